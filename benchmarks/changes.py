"""A stream of small changes to catalogues of different sizes, and what it does to the disk and to reads."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Table, Timing, duration, race, timed
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.texts import Texts
from dppserve_service.operations.context import Context, open_context
from dppserve_service.operations.names import plan_change
from dppserve_service.operations.rerank import plan
from dppserve_service.schemas.names import ChangeRequest
from dppserve_service.schemas.rerank import RerankRequest
from tests.service.stored import disk_bytes

DIMENSION, CHANGES = 64, 300


def run(data: Path) -> Iterator[Table]:
    costs, reads, first = [], [], 0.0
    for n_items in (10_000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder, open_context(Settings(data_dir=Path(folder))) as context:
            times, growth, ids = change_often(context, n_items)
            mean = float(np.mean(times.times))
            first = first or mean
            met = "met" if mean <= 2 * first else "MISSED"
            costs.append([n_items, duration(times.median), duration(mean), duration(max(times.times)), growth, met])
            reads += [[n_items, count, *read_times(context, ids[:count])] for count in (100, 1000)]
    yield Table(
        "Changing a catalogue",
        f"{CHANGES} changes in a row to n x {DIMENSION} items with string ids, in process and synced to disk. Each "
        "replaces 6 items, adds 2 and removes 2. Disk is the datasets' size at the end, with the upload and the kept "
        "versions, over the upload's. The target is a mean within twice that of the smallest catalogue.",
        ["Items", "Median", "Mean", "Longest", "Disk", "Target"],
        costs,
    )
    yield Table(
        "Reading a changed catalogue",
        "Medians in process, on the upload and on its last version. A look-up opens the dataset by name and finds and "
        "gathers the candidates' rows; re-ranking 10 of them includes it.",
        ["Items", "Candidates", "Look-up, upload", "Look-up, changed", "Re-rank, upload", "Re-rank, changed"],
        reads,
    )


def change_often(context: Context, n_items: int) -> tuple[Timing, float, list[str]]:
    """The time of each change, the growth on disk, and the ids that are left, shuffled."""
    rng, ids, times = np.random.default_rng(0), [f"sku-{row}" for row in range(n_items)], []
    values = rng.standard_normal((n_items, DIMENSION), np.float32)
    stored = context.store.add_blocks([Content("features", n_items, {"values": values}, {"ids": Texts.of(ids, "")})])
    for name in ("upload", "changed"):
        context.store.point(name, stored.id)
    for step in range(CHANGES):
        *replaced, one, other = rng.choice(n_items, 8, replace=False)
        removed, ids[one], ids[other] = [ids[one], ids[other]], f"new-{step}", f"newer-{step}"
        upserted, features = [ids[row] for row in (*replaced, one, other)], values[step : step + 8].tolist()
        request = ChangeRequest(ids=upserted, features=features, remove=removed)
        times.append(timed(plan_change(context, request, "changed").run))
    growth = disk_bytes(context.settings.data_dir / "datasets") / stored.size_bytes
    return Timing(times), growth, [ids[row] for row in rng.choice(n_items, 1000, replace=False)]


def read_times(context: Context, candidates: list[str]) -> list[str]:
    def look_up(name: str) -> None:
        dataset = context.store.open(name)
        dataset.gather(dataset.rows_of(asked[name].candidates))

    def rerank(name: str) -> None:
        plan(context, asked[name]).run()

    scores = np.random.default_rng(1).random(len(candidates)).tolist()
    # The upload lacks the added ids, so each is asked for ids of its own.
    own = {"upload": [id if id.startswith("sku") else f"sku-{row}" for row, id in enumerate(candidates)]}
    asked = {
        name: RerankRequest(dataset=name, candidates=own.get(name, candidates), scores=scores)
        for name in ("upload", "changed")
    }
    calls = [partial(call, name) for call in (look_up, rerank) for name in asked]
    return [duration(timing.median) for timing in race(*calls, seconds=0.15)]
