"""The playground in headless Chromium, driven as a person would drive it."""

import csv
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.link import network_lock

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 60_000


@contextmanager
def chromium():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        network_lock(changes=False),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        yield browser


class Playground:
    """A tab. `urls` are all that it requested, and `faults` its script errors and breaches of the content policy."""

    def __init__(self, page):
        self.page, self.urls, self.faults = page, [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._hear)

    def _hear(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def settle(self):
        expect(self.page.locator("#stage")).to_have_attribute("aria-busy", "false")

    def view(self, name):
        link = self.page.get_by_role("link", name=name)
        link.click()
        expect(link).to_have_attribute("aria-current", "page")
        self.settle()

    def choose(self, menu, value):
        self.page.get_by_label(menu, exact=True).select_option(value)
        self.settle()

    def slide(self, name, value):
        self.page.get_by_role("slider", name=name).fill(str(value))
        self.settle()

    def press(self, button):
        self.page.get_by_role("button", name=button, exact=True).click()

    def upload(self, path):
        """Send a file, and leave the dialog open."""
        if not self.page.locator("#upload").is_visible():
            self.press("Upload a file…")
        self.page.locator("#upload [name=file]").set_input_files(path)
        self.press("Upload and store")

    def finish_upload(self, label):
        self.press("Done")
        self.wait_for_data(label)

    def column(self, name):
        """The cells of one column of the chosen rows on screen."""
        return self.texts(f"#rows td:nth-child({self.texts('#rows th').index(name) + 1})")

    def download(self):
        with self.page.expect_download() as started:
            self.press("Download CSV")
        with started.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def wait_for_data(self, label):
        expect(self.page.locator("#data option:checked")).to_contain_text(label)
        self.settle()

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def numbers(self, selector):
        return [float(text.removesuffix("%")) for text in self.texts(selector)]

    def run_curl(self, call, folder, **environment):
        """The answer to the command on screen, run by a shell in `folder`."""
        if shutil.which("curl") is None:
            pytest.skip("curl is not on PATH")
        self.page.get_by_label("Run it yourself").select_option(call)
        command, environment = self.texts("#curl")[0], {"PATH": os.environ["PATH"], **environment}
        return json.loads(subprocess.check_output(["sh"], input=command, text=True, cwd=folder, env=environment))
