"""Every operation through every interface, beside a peer or a floor, worst first.

ROWS, an environment variable, is a regular expression that picks rows by their first cell:
ROWS='^Select|CLI' python -m benchmarks everything --data DIR
"""

import io
import math
import os
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from operator import itemgetter
from pathlib import Path

import numpy as np

from benchmarks.harness import Table, duration, serve, serve_peer, timed
from benchmarks.load import sampled
from benchmarks.survey.cases import CASES, Case
from benchmarks.survey.inputs import Fields
from benchmarks.survey.interfaces import Asker, CommandLine, Http, Library
from dppserve.laws.warm_up import compile_sampling

SECONDS_A_SIZE = 0.15
FEWEST_CALLS, MOST_CALLS = 5, 50
# Slow calls are repeated only for this long.
MOST_SECONDS = 1.0
# BLAS threads spin for about 0.1 s after a call, so two sides timed in quick turns would take each other's cores.
SETTLING_SECONDS = 0.12

METHOD = """\
Each call runs on n / 40, n / 10 and n made-up items. *Speed* is the rival's median time over ours at those sizes, \
and *Time* is ours at n. The target is 2 against a peer, and 0.33 against bare NumPy calls (in italics). *Gap* is the \
target over the lowest speed.

*Cold* calls get new data each time. *Stored*, *JSON* and *base64* go over HTTP, and the rival is charged a FastAPI \
round trip that only carries the same data. *CLI* is a whole process on a CSV file, against a short script."""
SCALING = "*MB* is the rise in resident memory in the first call at n, and *Growth* the exponent of time from n / 10."


def run(data: Path) -> Iterator[Table]:
    cases = [case for case in CASES if re.search(os.environ.get("ROWS", ""), case.title)]
    compile_sampling()
    with ExitStack() as stack:
        interfaces = {"Python": Library(), "CLI": CommandLine(Path(stack.enter_context(tempfile.TemporaryDirectory())))}
        if served := {case.via for case in cases} - interfaces.keys():
            servers = map(stack.enter_context, (serve(), serve_peer("benchmarks.survey.transport:app")))
            interfaces |= dict.fromkeys(served, Http(*servers))
        stack.enter_context(redirect_stdout(io.StringIO()))  # DPPy prints
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        rows = [_row(case, interfaces[case.via]) for case in cases]
    columns = ["Case", "n", "Time", "MB", "Growth", "Rival", "Speed", "Gap", "Why"]
    gap = columns.index("Gap")
    rows.sort(key=lambda row: -row[gap])
    yield Table("Every row, worst first", SCALING, columns, rows)
    brief = itemgetter(*(place for place, name in enumerate(columns) if name not in ("MB", "Growth")))
    missed = [brief(row) for row in rows if row[gap] > 1]
    count = f" {len(rows) - len(missed)} of {len(rows)} rows meet their target."
    yield Table("Rows that miss their target, worst first", METHOD + count, brief(columns), missed)


def _row(case: Case, interface: Library) -> list:
    rng = np.random.default_rng(list(case.title.encode()))  # so that no row finds another's data in the cache
    megabytes = _peak_megabytes(case, interface, rng)
    ours, theirs = np.transpose([_medians(case, interface, case.n // share, rng) for share in (40, 10, 1)])
    speeds = theirs / ours
    gap, growth = float(case.rival.target / speeds.min()), round(math.log10(ours[2] / ours[1]), 1) + 0.0
    shown = " / ".join(f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}" for speed in speeds)
    why = (case.reason or "Not profiled") if gap > 1 else ""
    print(case.title, *map(duration, ours), shown, sep="; ", file=sys.stderr)
    return [case.title, case.n, duration(ours[2]), megabytes, growth, case.rival.name, shown, round(gap, 2), why]


def _peak_megabytes(case: Case, interface: Library, rng: np.random.Generator) -> int:
    call = interface.ours(case, case.data(case.n, rng))(case.request(case.n, rng))
    before = interface.resident_bytes()
    with sampled(interface.resident_bytes, 0.002) as levels:
        call()
    return round((max(before, interface.resident_bytes(), *levels) - before) / 1e6)


def _medians(case: Case, interface: Library, n: int, rng: np.random.Generator) -> tuple[float, float]:
    """Seconds for dppserve and for its rival, which get the same data and requests."""
    seed = rng.integers(2**63)
    ours, theirs = (_median(case, side, n, np.random.default_rng(seed)) for side in (interface.ours, interface.rival))
    return ours, theirs


def _median(case: Case, side: Callable[[Case, Fields], Asker], n: int, rng: np.random.Generator) -> float:
    """Every call has a new request, made outside the timing."""
    time.sleep(SETTLING_SECONDS)
    if not case.cold:
        kept = side(case, case.data(n, rng))
        kept(case.request(n, rng))()
    times, stop = [], time.perf_counter() + SECONDS_A_SIZE
    while (len(times) < FEWEST_CALLS and sum(times) < MOST_SECONDS) or (
        len(times) < MOST_CALLS and time.perf_counter() < stop
    ):
        ask = side(case, case.data(n, rng)) if case.cold else kept
        times.append(timed(ask(case.request(n, rng))))
    return float(np.median(times))
