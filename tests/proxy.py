"""A real nginx on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.servers import free_port, wait_until

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path cgi; uwsgi_temp_path cgi; scgi_temp_path cgi;
    {blocks}
}}
"""


@contextmanager
def nginx(folder, locations="", upstreams="", *, blocks=None):
    """A client of an nginx with these `location` and `upstream` blocks, or with whole `blocks` that `listen 8080`."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("nginx is not installed")
    port = free_port()
    blocks = blocks or f"{upstreams} server {{ listen 8080; {locations} }}"
    text = CONFIGURATION.format(blocks=blocks).replace("listen 8080", f"listen 127.0.0.1:{port}")
    (folder / "nginx.conf").write_text(text)
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"])

    def listens():
        assert process.poll() is None, (folder / "nginx.log").read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        wait_until(listens, what="nginx")
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
            yield client
    finally:
        process.kill()
        process.wait()
