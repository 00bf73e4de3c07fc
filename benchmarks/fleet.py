"""Three replicas on a bucket through a rolling restart, 100 kills and two outages. Needs nginx and SeaweedFS."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from signal import SIGKILL, SIGTERM

import numpy as np

from benchmarks.harness import Table
from tests.buckets import S3Server
from tests.fleet import Fleet, fleet

KILLS, OUTAGE_SECONDS = 100, 10


def run(data: Path) -> Iterator[Table]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch, closing(S3Server(Path(scratch) / "s3")) as s3:
        os.environ.update(s3.environment())
        harms = {
            "A rolling restart, twice round": _roll,
            f"{KILLS} SIGKILLs of replicas": _kill,
            f"The store frozen for {OUTAGE_SECONDS} s": lambda _: _outage(s3.freeze, s3.thaw),
            f"The store killed, and started {OUTAGE_SECONDS} s later": lambda _: _outage(s3.close, s3.start),
        }
        with fleet(Path(scratch), s3.new_url()) as replicas:
            for title, harm in harms.items():
                replicas.counts.clear()
                with replicas.under_load():
                    replicas.wait_for_writes(10)
                    harm(replicas)
                    replicas.wait_for_writes(10)
                counts = [replicas.counts[kind] for kind in ("reads", "failed reads", "writes", "failed writes")]
                rows.append([title, *counts, replicas.n_lost()])
    yield Table(
        "Three replicas on a bucket, behind nginx",
        "One client re-ranks and three add items, two of them to one name. Each replica has its own folder. After each "
        "row a fourth, with an empty folder, checksums every dataset and looks for every acknowledged item. The "
        "targets are no failure in the first row, no failed re-rank in the last two, and nothing lost in any.",
        ["Harm", "Re-ranks", "Failed", "Changes", "Failed", "Acknowledged and lost"],
        rows,
    )


def _roll(replicas: Fleet) -> None:
    for number in [0, 1, 2] * 2:
        replicas.restart(number, SIGTERM)
        replicas.wait_for_writes(10)


def _kill(replicas: Fleet) -> None:
    rng = np.random.default_rng(0)
    for _ in range(KILLS):
        replicas.wait_for_writes(2)
        time.sleep(rng.uniform(0, 0.1))
        replicas.restart(rng.integers(3), SIGKILL)


def _outage(begin, end) -> None:
    begin()
    time.sleep(OUTAGE_SECONDS)
    end()
