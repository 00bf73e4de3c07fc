import base64
import socket
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dppserve.errors import BeyondLimitsError, InvalidInputError
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.texts import Texts
from dppserve_service.operations import datasets
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.datasets import DatasetInfo
from dppserve_service.schemas.files import UploadOptions
from dppserve_service.schemas.source import SourceFields
from tests.servers import wait_until
from tests.service.stored import label_sets, npy, parquet, sharing, store, upload

WHOLE = np.array([[0, 1, 2], [3, -4, 5]])


def inline(context, **fields):
    return open_source(context, SourceFields(**fields))


def encoded(array):
    return {"features_base64": base64.b64encode(array.astype("<f4").tobytes()).decode(), "dimension": array.shape[1]}


def test_the_same_numbers_have_one_id_however_they_are_sent(either_context):
    context = either_context
    negative_zero = np.where(WHOLE == 0, -0.0, WHOLE)
    arrays = [WHOLE.astype(kind) for kind in ("f2", "f4", "f8", ">f4", ">f8", "i1", ">i4", "i8")]
    arrays += [np.asfortranarray(WHOLE), negative_zero, negative_zero.astype("f4")]
    bodies = [
        {"features": WHOLE.tolist()},
        {"features": negative_zero.tolist(), "ids": [0, "1"]},
        encoded(negative_zero),
    ]
    ids = {upload(context, npy(array), "npy")["id"] for array in arrays}
    ids |= {store(context, **body) for body in bodies} | {inline(context, **body).id for body in bodies}
    ids.add(upload(context, "id,a,b,c\n0,-0,1,2.0\n1,3,-4,5e0\n", id_column="id")["id"])
    ids.add(upload(context, parquet({"v": WHOLE.tolist()}), "parquet")["id"])
    assert ids == set(context.store.ids()) and len(ids) == 1
    assert context.store.open(ids.pop()).values.dtype == np.float32


def test_any_difference_gives_another_id(context):
    square = [[1, 0], [0, 1]]
    beside = [
        {},
        {"ids": ["1", "0"]},
        {"ids": ["a", "bc"]},
        {"ids": ["ab", "c"]},
        {"quality": [1, 2]},
        {"target_columns": {"a": [1, 2]}},
        {"attributes": {"a": ["x", "y"]}},
        {"attributes": {"b": ["x", "y"]}},
        {"tags": {"a": [["x"], ["y"]]}},
        {"tags": {"a": [["x", "y"], []]}},
    ]
    bodies = [{"features": square, **more} for more in beside]
    bodies += [{"kernel_matrix": square}, {"marginal_kernel": square}, {"features": [[1, 0, 0, 1]]}]
    bodies += [{"features": [[1 + 1e-15, 0], [0, 1]]}]
    bodies += [{"graph": {"sources": [0], "targets": [1], **more}} for more in ({}, {"n_nodes": 3}, {"weights": [2]})]
    bodies += [{"graph": {"sources": [], "targets": [], "n_nodes": 2}}, {"features": square, "tags": {"a": [[], []]}}]
    ids = [store(context, **body) for body in bodies]
    assert len(set(ids)) == len(bodies)
    assert ids == [inline(context, **body).id for body in bodies]


@pytest.mark.parametrize("last", [0.1, 1e300, 1e-300, 2.0**24 + 1])
def test_a_number_that_needs_float64_in_the_last_block_widens_them_all(context, last):
    values = np.arange(300_000.0).reshape(-1, 3)
    values[-1, -1] = last
    dataset = context.store.open(upload(context, npy(values), "npy")["id"])
    np.testing.assert_array_equal(dataset.values, values, strict=True)
    assert dataset.id == Content("features", len(values), {"values": values}).hash()


WORDS = st.text('ab0179-é,"]', max_size=3) | st.text("ab", min_size=7, max_size=18)


@settings(derandomize=True, deadline=None)
@given(st.lists(WORDS, unique=True), st.lists(WORDS | st.integers(-2, 20) | st.integers() | st.just("a\0")))
def test_ids_are_found_as_a_dict_finds_them(ids, wanted):
    numbers = {"values": np.zeros((len(ids), 1))}
    listed = Dataset(Content("features", len(ids), numbers, {"ids": Texts.of(ids, "ids")}))
    numbered = Dataset(Content("features", len(ids), numbers))
    for dataset, own in [(listed, ids), (numbered, [str(row) for row in range(len(ids))])]:
        rows = {id: row for row, id in enumerate(own)}
        for asked in (wanted, own[::-1], [id for id in wanted if isinstance(id, int)]):
            assert dataset.rows_of(list(map(str, asked))).tolist() == [rows.get(str(id), -1) for id in asked]
        assert dataset.ids_of(np.arange(len(ids))[::-1]) == own[::-1]


def test_a_stored_dataset_gives_back_every_column(either_context):
    context = either_context
    tags = [["x", "y", "x"], [], ["y"]]
    beside = {"ids": ["007", "NA", "é"], "quality": [2, 0, 0.1], "target_columns": {"price": [1, 2, 3.3]}}
    body = {"features": [[1], [2], [0.1]], "attributes": {"shop": ["a", "b", "a"]}, "tags": {"genre": tags}, **beside}
    for dataset in (inline(context, **body), inline(context, dataset=store(context, **body))):
        rows = dataset.rows_of(["é", "7", "007", "NA"])
        array, positions = dataset.gather(rows)
        assert rows.tolist() == [2, -1, 0, 1] and positions[1] == -1
        assert array[positions[[0, 2, 3]], 0].tolist() == [0.1, 1, 2]
        assert dataset.quality(rows).tolist() == [0.1, 1, 2, 0]
        assert dataset.column("price").tolist() == [1, 2, 3.3]
        assert label_sets(dataset, "shop", rows) == sharing([["a"], [], ["a"], ["b"]])
        assert label_sets(dataset, "genre", rows) == sharing([tags[2], [], tags[0], tags[1]])


EDGE = {"sources": [0], "targets": [1]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "exactly one source"),
        ({"features": [[1]], "dataset": "a"}, "dataset and features"),
        ({"dataset": "a", "ids": ["x"]}, "ids goes with inline data"),
        ({"features": [[1, 2], [3]]}, "row 1"),
        ({"features": [[], []]}, "at least one number"),
        ({"features": [[1]], "dimension": 2}, "dimension is 2"),
        ({"kernel_matrix": [[1, 2]]}, "square"),
        ({"features": [[1], [2], [3]], "ids": ["7", "b", 7]}, "'7' names both item 0 and item 2"),
        ({"features": [[1]], "ids": ["a", "b"]}, "ids has 2"),
        ({"features": [[1]], "ids": ["a\0b"]}, r"U\+0000"),
        ({"features": [[1]], "quality": [-1]}, "row 0"),
        ({"features": [[1]], "attributes": {"a": []}}, r"attributes\['a'\] has 0"),
        ({"features": [[1]], "attributes": {"a": ["x"]}, "tags": {"a": [[]]}}, "both an attribute and a tag"),
        ({"features_base64": "AAAAAA=="}, "needs dimension"),
        ({"features_base64": "AAAAAA==", "dimension": 2}, "4 bytes"),
        ({"features_base64": "", "dimension": 2**62}, "dimension"),
        ({"features_base64": "AAé!", "dimension": 1}, "not base64"),
        (encoded(np.array([[1, 2], [3, np.nan]])), "row 1, column 1"),
        ({"graph": EDGE | {"n_nodes": 1}}, "node 1 at edge 0"),
        ({"graph": EDGE | {"targets": []}}, "one an edge"),
        ({"graph": EDGE | {"weights": [-1]}}, "0 or more"),
        ({"graph": EDGE, "quality": [1, 1]}, "no meaning for a graph"),
    ],
)
def test_unusable_data_is_refused_with_its_cause(context, body, words):
    with pytest.raises(InvalidInputError, match=words):
        inline(context, **body)


@pytest.mark.parametrize("graph", [EDGE | {"targets": [2**63 - 1]}, EDGE | {"n_nodes": 10**12}])
def test_a_huge_node_number_is_refused_at_once(context, graph):
    with pytest.raises(BeyondLimitsError, match="max_nodes"):
        inline(context, graph=graph)


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_heap_of_an_upload_is_bounded_by_the_block(context, tmp_path, order):
    path = tmp_path / "large.npy"
    np.save(path, np.ones((500_000, 32), np.float32, order=order))
    tracemalloc.start()
    datasets.upload(context, path, None, UploadOptions(format="npy"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_datasets_are_listed_page_by_page(either_context):
    context = either_context
    ids = sorted(store(context, features=[[number]]) for number in range(4))
    first = datasets.page(context, "", 2)
    last = datasets.page(context, first["next"], 2)
    assert [each["id"] for each in first["datasets"] + last["datasets"]] == ids
    assert last["next"] is None


def test_the_life_of_a_dataset_over_http(client):
    values = np.random.default_rng(40).standard_normal((200_000, 8)).astype(np.float32)
    file = npy(values)
    chunks = (file[start : start + 99_991] for start in range(0, len(file), 99_991))
    streamed = client.post("/v1/datasets/upload?format=npy", content=chunks)
    sent = client.post("/v1/datasets", json=encoded(values))
    assert (streamed.status_code, sent.status_code) == (201, 201)
    described = DatasetInfo(**sent.json())
    assert (described.id, described.n_items, described.dimension) == (streamed.json()["id"], 200_000, 8)
    url = f"/v1/datasets/{described.id}"
    assert client.get(url).json() == sent.json()
    assert sent.json() in client.get("/v1/datasets?limit=1000").json()["datasets"]

    assert client.put("/v1/names/life", json={"dataset": described.id}).json()["dataset"] == described.id
    assert client.delete(url).status_code == 409
    changed = client.post("/v1/names/life/changes", json={"remove": [3]}).json()
    assert (changed["n_items"], changed["parent"]) == (199_999, described.id)
    assert client.get("/v1/names/life").json() in client.get("/v1/names").json()["names"]
    assert [client.delete(url).status_code for _ in range(2)] == [204, 404]
    assert client.get(url).status_code == 404
    assert client.get("/v1/datasets/life").json()["id"] == changed["id"]
    assert [client.delete("/v1/names/life").status_code for _ in range(2)] == [204, 404]


@pytest.mark.parametrize(
    ("query", "request_fields", "words"),
    [
        ("", {"content": b"x"}, "format is required"),
        ("format=csv&colums=a", {"content": b"a\n1"}, "colums"),
        ("format=npy&id_column=a", {"content": npy(WHOLE)}, "id_column has no meaning"),
        ("format=npy", {"content": npy(WHOLE)[:-1]}, "cut short"),
        ("format=npy", {"content": b"x" * (20 << 20)}, "not an .npy file"),
        ("format=csv", {"files": {"file": b"a\n1"}}, "raw body"),
    ],
)
def test_a_bad_upload_gets_a_problem_document(client, query, request_fields, words):
    reply = client.post(f"/v1/datasets/upload?{query}", **request_fields)
    assert reply.status_code == 422
    assert words in reply.json()["detail"]


def test_an_upload_whose_client_leaves_stores_nothing(server):
    before, staging = set((server.data_dir / "datasets").iterdir()), server.data_dir / "staging"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = "POST /v1/datasets/upload?format=csv HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: 999\r\n\r\n"
        connection.sendall(head.encode() + b"a\n41\n42\n")
        wait_until(lambda: any(staging.iterdir()))
    wait_until(lambda: not any(staging.iterdir()))
    assert set((server.data_dir / "datasets").iterdir()) == before
