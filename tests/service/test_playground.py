"""The playground, in a real browser against a real server."""

import csv
import io
import os
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.playground import Playground, chromium

AWKWARD_IDS = [
    '<img src="x" onerror="document.title=1">',
    "</title><script>document.title=1</script>",
    "it's $(touch made) `touch made` $HOME !! \\",
    "two\nJSON\ntouch made",
    "__proto__",
    "naïve 猫 🐆 \u202eright to left",
    "007",
    "=1+1",
    "w" * 300,
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens the playground. Afterwards no test may have met a script error or left the server's origin."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, permissions=["clipboard-read"]) as context:
        tab, origins = Playground(context.new_page()), []

        def visit(server, view="sample"):
            origins.append(f"{server.url}/")
            tab.page.goto(f"{server.url}/#{view}")
            tab.settle()
            return tab

        yield visit
        assert tab.faults == []
        assert [url for url in tab.urls if not url.startswith(tuple(origins))] == []


@pytest.fixture
def store(client):
    """Stores data under a name, which puts it in the menu however many datasets the server has."""

    def store(data):
        dataset = client.post("/v1/datasets", json=data).json()["id"]
        client.put("/v1/names/playground", json={"dataset": dataset}).raise_for_status()
        return dataset

    yield store
    client.delete("/v1/names/playground")


def test_the_files_come_with_a_strict_policy_and_no_others_are_served(client):
    policy = client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert set(re.findall(r"'(.*?)'", policy)) == {"none", "self", "script"}
    assert client.get("/playground/views/graph.js").headers["content-type"].startswith("text/javascript")
    for name in ("nothing.js", "%2e%2e/settings.py", "views"):
        assert client.get(f"/playground/{name}").status_code == 404


def test_the_samples_on_screen_are_those_that_the_commands_give(visit, server, tmp_path):
    tab = visit(server)
    first = tab.column("id")
    tab.page.get_by_role("button", name="Draw again").press("Enter")
    tab.settle()
    drawn = tab.run_curl("DPP sample", tmp_path)["samples"][0]
    assert first != tab.column("id") == drawn["ids"]
    independent = tab.run_curl("Independent sample", tmp_path)["samples"][0]["ids"]
    assert [title.split()[0] for title in tab.texts(".baseline .ring title")] == list(dict.fromkeys(independent))

    chances = np.array(tab.run_curl("Inclusion probabilities", tmp_path)["probabilities"])
    assert [float(row["inclusion_probability"]) for row in tab.download()] == chances[drawn["indices"]].tolist()
    areas = np.square(tab.page.locator(".ours .dot").evaluate_all("dots => dots.map(dot => dot.r.baseVal.value)"))
    np.testing.assert_allclose(areas / areas.sum(), chances / chances.sum(), rtol=0.02)

    tab.choose("Scores", "query")
    tab.slide("Diversity", 0.02)
    assert tab.texts("#problem") == [""]
    assert drawn["ids"] != tab.column("id")
    tab.slide("Size", 8)
    tab.press("auto")
    tab.settle()
    answer = tab.run_curl("DPP sample", tmp_path)
    assert drawn["ids"] != tab.column("id") == answer["samples"][0]["ids"]
    assert tab.numbers("output[for=bandwidth]") == pytest.approx([answer["kernel"]["bandwidth"]], rel=0.005)


def test_a_refusal_is_shown_with_a_way_on(visit, server, tmp_path):
    tab = visit(server)
    tab.choose("Kernel", "cosine")
    expect(tab.page.get_by_role("alert")).to_contain_text(tab.run_curl("DPP sample", tmp_path)["detail"])
    expect(tab.page.get_by_role("alert")).to_contain_text("Lower the size")
    tab.press("Reset the settings")
    tab.settle()
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    assert len(tab.column("id")) == 30

    tab.page.context.set_offline(True)
    tab.slide("Size", 5)
    tab.page.context.set_offline(False)
    tab.press("Try again")
    expect(tab.page.locator(".ours .ring")).to_have_count(5)


def test_reranking_offers_each_strategy_and_follows_the_keyboard(visit, server, tmp_path):
    tab, lists = visit(server, "rerank"), set()
    assert '"strategy": "coverage"' in tab.texts("#curl")[0]
    for strategy in ("mmr", "coverage", "dpp"):
        tab.choose("Strategy", strategy)
        answer = tab.run_curl("Re-ranked list", tmp_path)
        assert tab.column("id") == tab.texts(".ours .id") == [result["id"] for result in answer["results"]]
        lists.add(tuple(tab.column("id")))
    assert len(lists) == 3
    for panel, metrics in [("ours", answer["metrics"]["reranked"]), ("baseline", answer["metrics"]["score_order"])]:
        wanted = [100 * metrics["relevance_kept"], metrics["mean_distance"], metrics["least_distance"]]
        assert tab.numbers(f".{panel} dd") == pytest.approx(wanted, rel=0.005, abs=0.0005)

    tab.page.get_by_role("slider", name="Diversity").press("Home")
    tab.settle()
    assert tab.texts(".ours .id") == tab.texts(".baseline .id")
    assert tab.texts(".ours .id")[0].startswith("car")
    tab.page.get_by_role("application").focus()
    for _ in range(4):
        tab.page.keyboard.press("ArrowRight")
        tab.settle()
    assert not tab.texts(".ours .id")[0].startswith("car")


def test_an_overtaken_answer_is_never_drawn(visit, server):
    tab, held = visit(server, "rerank"), []
    tab.page.route("**/v1/rerank", lambda route: held.append(route))

    def wait_for_requests(count):
        while len(held) < count:
            tab.page.wait_for_timeout(20)

    for size in (3, 4, 5):
        tab.page.get_by_role("slider", name="Results").fill(str(size))
        wait_for_requests(2)
    for route in held[:2]:
        route.continue_()
    wait_for_requests(4)
    assert [route.request.post_data_json["size"] for route in held] == [3, 3, 5, 5]
    assert len(tab.texts(".ours .id")) == 10
    for route in held[2:]:
        route.continue_()
    tab.settle()
    assert len(tab.texts(".ours .id")) == 5


def test_every_view_chooses_from_the_whole_of_a_large_dataset(visit, server, store, tmp_path):
    features = np.random.default_rng(0).normal(size=(3000, 32)).round(2)
    store({"features": features.tolist()})
    tab = visit(server, "coreset")
    assert len(tab.texts(".ours .weight")) == 40
    tab.choose("Data", "playground (3,000 × 32)")
    coreset, shown = tab.run_curl("DPP coreset", tmp_path)["samples"][0], set(tab.run_curl("Layout", tmp_path)["ids"])
    assert [(row["id"], float(row["weight"])) for row in tab.download()] == list(
        zip(coreset["ids"], coreset["weights"], strict=True)
    )
    assert tab.numbers(".ours dd") == pytest.approx(
        [100 * coreset["mean_error"], 100 * coreset["max_error"]], rel=0.005
    )
    expect(tab.page.locator("#notes")).to_contain_text("1,000 of the 3,000 items")
    for view in ("Sample", "Coreset", "Select", "Re-rank"):
        tab.view(view)
        assert set(tab.column("id")) - shown

    tab.page.locator(".place").last.click(force=True)
    tab.settle()
    units = features / np.linalg.norm(features, axis=1, keepdims=True)
    cosines = units @ units[int(tab.texts("#asked .id")[0])]
    assert tab.texts(".baseline .id") == [str(row) for row in np.argsort(-cosines)[1:11]]

    tab.view("Select")
    tab.page.get_by_role("spinbutton", name="Size").fill("450")
    tab.page.keyboard.press("Enter")
    tab.settle()
    assert [row["id"] for row in tab.download()] == tab.run_curl("Selection", tmp_path)["ids"]
    assert (len(tab.column("id")), len(tab.texts(".ours .weight"))) == (200, 450)


def test_a_named_dataset_can_be_deleted(visit, server, store):
    dataset = store({"features": [[0.5], [1.25], [9]]})
    tab = visit(server)
    tab.choose("Data", dataset)
    tab.page.once("dialog", lambda dialog: dialog.dismiss())
    tab.press("Delete")
    assert server.client.get("/v1/datasets/playground").status_code == 200
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.press("Delete")
    tab.wait_for_data("Points in a disc")
    assert server.client.get(f"/v1/datasets/{dataset}").status_code == 404


@pytest.mark.parametrize(
    ("data", "n_drawn"),
    [
        ({"kernel_matrix": (np.eye(20) + 0.5).tolist()}, 3),
        ({"marginal_kernel": np.diag([1.0] * 3 + [0.0] * 17).tolist()}, 3),
        ({"features": [[7.0]]}, 1),
    ],
    ids=["kernel matrix", "projection", "one item"],
)
def test_other_kinds_of_stored_data_are_sampled(visit, server, store, data, n_drawn):
    dataset = store(data)
    tab = visit(server, "graph")
    tab.choose("Data", dataset)
    expect(tab.page.locator(".ours .picked")).to_have_count(n_drawn)


def test_a_graph_signal_is_rebuilt_on_the_example_and_on_an_edge_list(visit, server, tmp_path):
    tab = visit(server, "graph")
    assert tab.column("id") == tab.run_curl("DPP sample", tmp_path)["samples"][0]["ids"]
    rebuilt = tab.run_curl("From DPP nodes", tmp_path)
    signal, values = (
        np.array([float(title.rpartition(" ")[2]) for title in tab.texts(f"{panel} .node title")])
        for panel in (".panel:first-child", ".ours")
    )
    assert values == pytest.approx(rebuilt["values"], rel=0.005)
    error = np.sqrt(np.mean(np.square(values - signal)))
    assert tab.numbers(".ours dd") == pytest.approx([20, error, rebuilt["noise_gain"]], rel=0.01)
    tab.choose("Method", "forest")
    tab.slide("Nodes to measure", 80)
    assert tab.numbers(".ours dd")[1] < error

    (tmp_path / "road.csv").write_text("from,to\nx,y\n" + "".join(f"n{node},n{node + 1}\n" for node in range(1499)))
    tab.upload(tmp_path / "road.csv")
    tab.finish_upload("road.csv (1,502 nodes)")
    assert len(tab.texts(".ours .ring")) == 20
    expect(tab.page.locator("#notes")).to_contain_text("1,000 of the 1,500 nodes")


def test_an_own_file_needs_no_typing_and_its_text_stays_text(visit, server, tmp_path):
    header = ["name", "<i>kind</i>", "x", "y", "z"]
    rows = [[name, f"<b>{row % 2}</b>", row**3 % 11, -(row**2 % 7), row % 3] for row, name in enumerate(AWKWARD_IDS)]
    with (tmp_path / "mine.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    tab = visit(server, "select")
    tab.upload(tmp_path / "mine.csv")
    expect(tab.page.get_by_label("Role of x")).to_have_value("number")
    tab.wait_for_data("mine.csv")
    first_reading = tab.page.get_by_label("Data", exact=True).input_value()
    for column, role in [("name", "id"), ("<i>kind</i>", "attribute"), ("z", "unused")]:
        tab.page.get_by_label(f"Role of {column}").select_option(role)
    tab.press("Read it again")
    tab.finish_upload("mine.csv (9 × 2)")
    assert server.client.get(f"/v1/datasets/{first_reading}").status_code == 404

    tab.slide("Size", 9)
    tab.page.reload()
    tab.wait_for_data("mine.csv")
    assert sorted(tab.column("name")) == sorted(AWKWARD_IDS)
    taken = tab.download()
    wanted = [[str(cell).replace("=1", "'=1", cell == "=1+1") for cell in row] for row in rows]
    assert sorted([row[name] for name in header] for row in taken) == sorted(wanted)
    tab.page.locator("#copy-rows").click()
    copied = tab.page.evaluate("navigator.clipboard.readText()")
    assert list(csv.DictReader(io.StringIO(copied, newline=""), delimiter="\t")) == taken

    tab.page.set_viewport_size({"width": 360, "height": 740})
    for view in ("Sample", "Select", "Coreset", "Re-rank"):
        tab.view(view)
        assert set() < set(tab.column("name")) <= set(AWKWARD_IDS)
        assert tab.texts("body :is(main, dialog) :is(img, script, b, i)") == []
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 360
    assert tab.texts(".legend .id") == ["<b>0</b>", "<b>1</b>"]
    assert [result["id"] for result in tab.run_curl("Re-ranked list", tmp_path)["results"]] == tab.texts(".ours .id")
    assert not (tmp_path / "made").exists()


def test_a_mended_file_is_asked_for_again(visit, server, tmp_path):
    path, tab = tmp_path / "mended.csv", visit(server)
    path.write_text("x,y\n1.5,2\n3,4,5,6\n7,1\n")
    tab.upload(path)
    expect(tab.page.locator("#upload [role=alert]")).to_be_visible()
    path.write_text("x,y\n1.5,2\n3,4\n7,1\n")
    os.utime(path, (0, path.stat().st_mtime + 5))
    tab.press("Upload and store")
    expect(tab.page.locator("#upload [role=alert]")).to_contain_text("mended.csv has changed")
    tab.upload(path)
    tab.finish_upload("mended.csv (3 × 2)")


def test_a_file_of_text_is_searched_by_a_typed_query(visit, server, tmp_path):
    reviews = [
        f"The {thing} {verdict}"
        for thing in ("soup", "train to the coast", "phone battery", "hotel bed")
        for verdict in ("was better than I had hoped", "let me down once again", "was just as it should be")
    ]
    (tmp_path / "reviews.csv").write_text("\n".join(["review", *reviews]))
    tab = visit(server, "rerank")
    tab.upload(tmp_path / "reviews.csv")
    tab.finish_upload("reviews.csv")
    tab.page.get_by_label("Query", exact=True).fill("railway journey")
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator("#asked")).to_contain_text("railway journey")
    assert all("train" in text for text in tab.texts(".baseline .item")[:3])


def test_the_key_is_asked_for_and_stays_out_of_the_command(visit, start_server, tmp_path):
    tab = visit(start_server(api_keys="open-sesame"))
    field = tab.page.get_by_label("Bearer key")
    field.fill("wrong")
    field.press("Enter")
    expect(tab.page.locator("#key [role=alert]")).to_contain_text("not one of this server's")
    tab.settle()
    field.fill("open-sesame")
    field.press("Enter")
    expect(tab.page.locator(".ours .ring")).to_have_count(30)
    assert "open-sesame" not in tab.page.content() + "".join(tab.urls)
    assert tab.run_curl("DPP sample", tmp_path)["status"] == 401
    answer = tab.run_curl("DPP sample", tmp_path, DPPSERVE_API_KEY="open-sesame")
    assert answer["samples"][0]["ids"] == tab.column("id")


def test_an_upload_that_lacks_the_key_asks_for_it_and_goes_on(visit, start_server, tmp_path):
    tab = visit(start_server(api_keys="open-sesame"))
    tab.page.locator("#key").get_by_role("button", name="Cancel").click()
    np.save(tmp_path / "large.npy", np.random.default_rng(0).random((10_000, 256), np.float32))
    tab.upload(tmp_path / "large.npy")
    tab.page.get_by_label("Bearer key").fill("open-sesame")
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator("#stored")).to_have_text("Stored 10,000 items")
