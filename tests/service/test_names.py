import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import ConflictError, NotFoundError
from dppserve_service.base.waiting import AT_ONCE
from dppserve_service.datasets import changes
from dppserve_service.disk.sealed import hash_of
from dppserve_service.operations import datasets, jobs, names
from dppserve_service.operations.context import open_context
from dppserve_service.operations.prepare import plan_prepare
from dppserve_service.schemas.names import ChangeAnswer
from dppserve_service.schemas.prepare import PrepareRequest
from tests.service.stored import Data, change, disk_bytes, label_sets, npy, open_store, point, sharing, store, upload


@dataclass(frozen=True)
class Cached:
    value: int


@pytest.fixture
def context(either_context):
    return either_context


def catalogue(context, n_items=1000, dimension=4):
    values = np.random.default_rng(0).standard_normal((n_items, dimension)).astype(np.float32)
    return point(context, "shop", upload(context, npy(values), "npy")["id"])["dataset"]


def add_item(context, id, name="shop", step=4):
    return change(context, name, ids=[id], features=[[1, 2, 3, step]])["id"]


def random_item(rng, precise=False):
    values = rng.standard_normal(2) if precise else rng.integers(99, size=2)
    return (
        values.tolist(),
        rng.random(),
        str(rng.integers(4)),
        [str(tag) for tag in rng.integers(5, size=rng.integers(3))],
    )


def fields_of(items):
    features, quality, shops, genres = (list(column) for column in zip(*items.values(), strict=True))
    beside = {"attributes": {"shop": shops}, "tags": {"genre": genres}, "target_columns": {"y": quality}}
    return {"ids": list(items), "features": features, "quality": quality, **beside}


def assert_holds(dataset, items, asked):
    """`dataset` reads as the dict `items` does, in its order."""
    row_of, listed = {id: row for row, id in enumerate(items)}, list(items.values())
    rows = dataset.rows_of(asked)
    assert rows.tolist() == [row_of.get(id, -1) for id in asked]
    assert dataset.ids_of(np.arange(dataset.n_items)) == list(items)
    assert dataset.values.tolist() == [item[0] for item in listed]
    assert dataset.quality().tolist() == dataset.column("y").tolist() == [item[1] for item in listed]
    array, positions = dataset.gather(rows)
    assert [array[at].tolist() if at >= 0 else None for at in positions] == [items.get(id, [None])[0] for id in asked]
    assert dataset.quality(rows).tolist() == [items[id][1] if id in items else 1 for id in asked]
    assert label_sets(dataset, "shop", rows) == sharing([[items[id][2]] if id in items else [] for id in asked])
    assert label_sets(dataset, "genre", rows) == sharing([items[id][3] if id in items else [] for id in asked])


@pytest.mark.parametrize(("n_items", "prefix", "most_parts"), [(4, "", 1), (150, "sku-", 2), (2500, "", 3)])
def test_a_stream_of_changes_reads_as_a_dict_does(context, monkeypatch, n_items, prefix, most_parts):
    monkeypatch.setattr(changes, "_SMALL_LAYER_BYTES", 0)
    rng = np.random.default_rng(n_items)
    items = {f"{prefix}{row}": random_item(rng) for row in range(n_items)}
    point(context, "shop", store(context, **fields_of(items)))
    busy = [f"{prefix}{number}" for number in rng.permutation(range(max(0, n_items - 150), n_items + min(n_items, 90)))]
    part_counts = set()
    for step in range(70):
        touched = rng.permutation(busy)[: rng.choice([1, 2, 5, 60], p=[0.3, 0.3, 0.3, 0.1])].tolist()
        cut = rng.integers(len(touched) + 1)
        upserts, removed = {id: random_item(rng, precise=step == 50) for id in touched[:cut]}, touched[cut:]
        answer = ChangeAnswer(**change(context, "shop", remove=removed, **(fields_of(upserts) if upserts else {})))
        assert (answer.n_added, answer.n_removed) == (len(upserts.keys() - items), len(items.keys() & removed))
        assert bool(answer.notes) == (answer.n_removed < len(removed))
        items = {id: item for id, item in (items | upserts).items() if id not in removed}
        assert_holds(dataset := context.store.open("shop"), items, [*busy, "absent", f"{prefix}0"])
        part_counts.add(len(dataset.parts))
    assert max(part_counts) >= most_parts
    with open_store(context.settings) as restarted:
        assert_holds(restarted.open("shop"), items, busy)


def test_a_large_version_is_assembled_whole(context):
    values = np.array(context.store.open(catalogue(context, 300_000)).values)
    change(context, "shop", ids=["new", "7"], features=[[1, 2, 3, 4], [5, 6, 7, 8]], remove=["0"])
    values[7] = 5, 6, 7, 8
    np.testing.assert_array_equal(context.store.open("shop").values, np.vstack([values[1:], [1, 2, 3, 4]]))


def test_a_list_of_ids_that_is_read_in_slices_counts_as_a_whole(context):
    ids = [f"né-{number}" for number in np.random.default_rng(0).permutation(2 * AT_ONCE + 7)]
    point(context, "shop", parent := store(context, features=np.ones((len(ids), 1)).tolist(), ids=ids))
    assert context.store.open("shop").rows_of([*ids, "a\0b"]).tolist() == [*range(len(ids)), -1]
    answer = change(context, "shop", remove=ids[2:] + ids[5:9])
    assert (answer["n_removed"], answer["id"]) == (len(ids) - 2, hash_of(["change", parent, None, sorted(ids[2:])]))


def test_a_catalogue_can_be_emptied_and_filled_again(context):
    catalogue(context, 2)
    assert change(context, "shop", remove=[0, 1])["n_items"] == 0
    assert context.store.open("shop").rows_of(["0"]).tolist() == [-1]
    add_item(context, "new")
    assert context.store.open("shop").values.tolist() == [[1, 2, 3, 4]]


def test_an_item_whose_id_is_its_row_in_the_layer_is_found(context):
    point(context, "shop", store(context, features=np.ones((40, 1)).tolist(), ids=[f"sku-{row}" for row in range(40)]))
    change(context, "shop", ids=["0"], features=[[2]], remove=["sku-3"])
    assert context.store.open("shop").rows_of(["0", "1", "sku-3", "sku-4"]).tolist() == [39, -1, -1, 3]


def test_a_version_is_named_by_its_parent_and_its_change(context):
    point(context, "twin", catalogue(context))
    first = add_item(context, "a")
    assert add_item(context, "a", "twin") == first
    assert len({first, add_item(context, "a", step=5), add_item(context, "b", "twin")}) == 3


def test_changes_write_little_and_never_fill_the_disk(context):
    original = catalogue(context, 20_000)
    folder = context.settings.data_dir
    size = disk_bytes(folder)
    versions = [add_item(context, str(step % 7), step=step) for step in range(40)]
    assert disk_bytes(folder) < 1.1 * size
    assert context.store.ids() == sorted([original, *versions[-4:]])
    assert names.describe(context, "shop")["previous_versions"] == versions[-2:-5:-1]
    assert len(context.store.open("shop").parts) == 2


def test_only_replaced_versions_that_no_name_holds_expire(context):
    original = catalogue(context)
    pinned, dropped = add_item(context, "a"), add_item(context, "b")
    point(context, "pinned", pinned)
    context.cache.fetch(Data(dropped), "key", Cached, lambda: Cached(1))
    for step in range(5):
        add_item(context, str(step))
    assert [context.store.exists(id) for id in (original, pinned, dropped)] == [True, True, False]
    assert context.cache.peek(Data(dropped), "key") is None


def test_replaced_versions_go_with_their_name(context):
    original = catalogue(context)
    *_, shared, cached, current = (add_item(context, str(step)) for step in range(6))
    point(context, "other", shared)
    context.cache.fetch(Data(cached), "key", Cached, lambda: Cached(1))
    context.store.unname("shop")
    assert context.store.ids() == sorted([original, shared, current])
    assert not context.cache.holds(Data(cached), "key")
    point(context, "other", original)
    context.store.unname("other")
    for dataset in (current, original):
        datasets.delete(context, dataset)
    assert not [
        path for kept in ("datasets", "objects", "cache/*") for path in context.settings.data_dir.glob(f"**/{kept}/*")
    ]


def test_a_version_that_a_job_holds_outlives_its_name_only_until_the_job_goes(context):
    catalogue(context)
    version = add_item(context, "a")
    job = jobs.plan_submit("/v1/datasets/{id}/prepare", plan_prepare, context, PrepareRequest(), id="shop").run()["id"]
    add_item(context, "b")
    context.store.unname("shop")
    jobs.delete(context, job)  # This cancels it.
    assert context.store.exists(version)
    jobs.delete(context, job)
    assert not context.store.exists(version)


def test_a_request_in_flight_outlives_its_version(context):
    original = catalogue(context, 300_000)
    in_flight = context.store.open(add_item(context, "a"))
    datasets.delete(context, original)
    for step in range(5):
        add_item(context, str(step))
    assert not context.store.exists(in_flight.id)
    assert in_flight.values[in_flight.rows_of(["a"])].tolist() == [[1, 2, 3, 4]]


def test_deleting_removes_the_caches_and_no_other_dataset(context):
    original = catalogue(context)
    version = add_item(context, "a")
    for dataset in (original, version):
        context.cache.fetch(Data(dataset), "key", Cached, lambda: Cached(1))
    with pytest.raises(ConflictError, match="'shop' points at"):
        datasets.delete(context, version)
    datasets.delete(context, original)
    assert [context.cache.peek(Data(dataset), "key") for dataset in (original, version)] == [None, Cached(1)]
    with open_store(context.settings) as restarted:
        assert restarted.open("shop").values.shape == (1001, 4)


def test_another_process_sees_names_and_deletions_at_once(context):
    first, second = store(context, features=[[1]]), store(context, features=[[2]])
    with open_store(context.settings) as other:
        for dataset in (first, second) * 5:
            point(context, "shop", dataset)
            assert other.open("shop").id == dataset
        datasets.delete(context, first)
        context.store.unname("shop")
        for reference in (first, "shop"):
            with pytest.raises(NotFoundError):
                other.open(reference)


def add_items(settings, writer):
    with open_context(settings) as context, ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda step: add_item(context, f"{writer}-{step}"), range(20)))


def test_concurrent_changes_apply_in_turn_while_reads_go_on(context):
    catalogue(context, 400)
    settings, sizes = context.settings.model_copy(update={"keep_versions": 0}), []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        writers = [processes.submit(add_items, settings, writer) for writer in "ab"]
        while wait(writers, 0.002).not_done:
            sizes.append(context.store.open("shop").n_items)
    assert [writer.exception() for writer in writers] == [None, None]
    assert sizes == sorted(sizes)
    added = context.store.open("shop").ids_of(np.arange(400, 440))
    assert set(added) == {f"{writer}-{step}" for writer in "ab" for step in range(20)}
    assert len(context.store.ids()) == 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "empty"),
        ({"features": [[1]], "quality": [1]}, "need ids"),
        ({"ids": ["0"]}, "nothing to upsert"),
        ({"ids": ["a"], "quality": [1]}, "no item 'a'"),
        ({"ids": ["0"], "attributes": {"aisle": ["x"]}}, "has no attribute aisle"),
        ({"ids": ["0"], "quality": [1, 2]}, "2 numbers"),
        ({"ids": ["a"], "features": [[1, 2]], "quality": [1]}, "2 numbers"),
        ({"ids": ["a"], "features": [[1]]}, "also needs the dataset's quality"),
        ({"ids": ["a"], "features": [[1]], "quality": [1], "tags": {"genre": [[]]}}, "has no tag genre"),
        ({"ids": ["a"], "features": [[1]], "quality": [1], "remove": ["a"]}, "both upserted and removed"),
        ({"ids": ["a", "a"], "features": [[1], [2]], "quality": [1, 1]}, "unique"),
    ],
)
def test_a_refused_change_changes_nothing(context, fields, words):
    original = point(context, "shop", store(context, features=[[1]], quality=[2]))["dataset"]
    with pytest.raises(InvalidInputError, match=words):
        change(context, "shop", **fields)
    assert context.store.ids() == [context.store.resolve("shop")] == [original]


def test_an_upsert_without_features_changes_only_the_columns_that_it_sends(context):
    rng = np.random.default_rng(0)
    items = {f"sku-{row}": random_item(rng) for row in range(50)}
    point(context, "shop", store(context, **fields_of(items)))
    answer = change(context, "shop", ids=["sku-7", "sku-2"], attributes={"shop": ["new", "1"]}, remove=["sku-0"])
    change(context, "shop", ids=["sku-2"], tags={"genre": [["x", "y"]]})
    assert (answer["n_added"], answer["n_replaced"], answer["n_removed"]) == (0, 2, 1)
    items |= {"sku-7": (*items["sku-7"][:2], "new", items["sku-7"][3]), "sku-2": (*items["sku-2"][:2], "1", ["x", "y"])}
    del items["sku-0"]
    assert_holds(context.store.open("shop"), items, ["sku-0", *items])


@pytest.mark.parametrize(
    "empty", [{"features": []}, {"features": [], "dimension": 2}, {"features_base64": "", "dimension": 2}]
)
def test_a_catalogue_can_start_empty(context, empty):
    point(context, "shop", store(context, **empty))
    assert change(context, "shop", remove=["a"])["n_items"] == 0
    if "dimension" in empty:
        with pytest.raises(InvalidInputError, match="have 2"):
            add_item(context, "a")
    rng, items = np.random.default_rng(0), {}
    for id in "bac":
        items[id] = random_item(rng)
        assert change(context, "shop", **fields_of({id: items[id]}))["n_added"] == 1
    assert_holds(context.store.open("shop"), items, list("abcd"))


def test_a_change_that_is_sent_again_makes_no_version(context):
    catalogue(context)
    earlier, fields = add_item(context, "a"), {"ids": ["b", "3"], "features": [[0.1] * 4] * 2, "remove": ["7"]}
    first = change(context, "shop", **fields)["id"]
    latest = add_item(context, "from another caller")
    for _ in range(4):
        again = change(context, "shop", **fields)
        assert (again["id"], "no new version" in again["notes"][-1]) == (latest, True)
    assert names.describe(context, "shop")["previous_versions"] == [first, earlier]


def test_if_dataset_lets_one_of_several_racing_writers_through(context):
    def wins(write):
        with suppress(ConflictError):
            return write()

    original, other = store(context, features=[[1]]), store(context, features=[[2]])
    assert wins(lambda: point(context, "shop", original, if_dataset=original)) is None
    assert wins(lambda: change(context, "shop", remove=["0"], if_dataset=original)) is None
    point(context, "shop", original, if_dataset="")
    assert wins(lambda: point(context, "shop", other, if_dataset="")) is None
    writes = [partial(change, context, "shop", ids=[id], features=[[3]], if_dataset=original) for id in "abc"]
    with ThreadPoolExecutor(4) as threads:
        (won,) = filter(None, threads.map(wins, [*writes, partial(point, context, "shop", other, if_dataset=original)]))
    assert context.store.resolve("shop") == won["dataset"]


def test_names_that_differ_only_in_case_share_no_file(context):
    pointed = {name: store(context, features=[[number]]) for number, name in enumerate(["SHOP", "Shop", "shop"])}
    for name, dataset in pointed.items():
        point(context, name, dataset)
    assert {each["name"]: each["dataset"] for each in names.describe_all(context)["names"]} == pointed
    paths = [str(path) for path in context.settings.data_dir.rglob("*")]
    assert len({path.casefold() for path in paths}) == len(paths)


def test_a_change_touches_no_more_files_among_many_names(context, monkeypatch):
    def files_touched(step):
        touched = []
        with monkeypatch.context() as patch:
            for name in ("open", "stat", "access", "listdir", "scandir"):
                patch.setattr(os, name, partial(counting, getattr(os, name), touched))
            add_item(context, str(step), step=-1)
        return sum(touched)

    def counting(call, touched, *arguments, **keywords):
        result = call(*arguments, **keywords)
        touched.append(
            (threading.current_thread() is threading.main_thread()) * (1 + len(result if type(result) is list else []))
        )
        return result

    catalogue(context)
    among_few = [files_touched(step) for step in range(6)][-1]
    for number in range(30):
        point(context, f"other-{number}", store(context, features=[[number]]))
    assert files_touched(6) <= among_few + 10


def test_only_features_can_be_changed(context):
    point(context, "kernel", store(context, kernel_matrix=[[1]]))
    with pytest.raises(InvalidInputError, match="kernel_matrix"):
        change(context, "kernel", remove=["0"])


@pytest.mark.parametrize("name", ["..", "../format.json", "a/b", "a b", "a\n", "a\0", "", "0" * 64])
def test_a_name_is_never_a_path_or_an_id(context, name):
    with pytest.raises(InvalidInputError, match="cannot be a name"):
        point(context, name, store(context, features=[[1]]))
    with pytest.raises(NotFoundError):
        context.store.open(name)
