"""A progress bar on standard error, once work has taken a second and only on a terminal. Compiling is always told."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[str, int, int], None]

COMPILING = "compiling, for this first run only"

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.2
_WITH_TOTAL = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
_WITHOUT_TOTAL = "{desc}: {elapsed}"


@contextmanager
def progress_bar() -> Iterator[Report]:
    """Gives `report(stage, done, total)`. A thread draws the bar, so that its clock runs through long steps."""
    latest, finished = [("working", 0, 0)], threading.Event()
    tell_from = math.inf if sys.stderr.isatty() else time.monotonic() + 2 * _QUIET_SECONDS

    def report(stage: str, done: int, total: int) -> None:
        nonlocal tell_from
        if stage == COMPILING and time.monotonic() > tell_from:
            print(f"dppserve: {COMPILING}", file=sys.stderr, flush=True)
            tell_from = math.inf
        latest[0] = (stage, done, total) if done < total or not total else ("working", 0, 0)

    def draw() -> None:
        if finished.wait(_QUIET_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(desc="working", bar_format=_WITHOUT_TOTAL, leave=False, dynamic_ncols=True) as bar:
            while not finished.wait(_REFRESH_SECONDS):
                bar.desc, bar.n, bar.total = latest[0]
                bar.bar_format = _WITH_TOTAL if bar.total else _WITHOUT_TOTAL
                bar.refresh()

    drawer = threading.Thread(target=draw, name="progress", daemon=True)
    if sys.stderr.isatty():
        drawer.start()
    try:
        yield report
    finally:
        finished.set()
        if drawer.is_alive():
            drawer.join()
