"""200 SIGKILLs during uploads, changes, renames and deletions."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Table
from tests.crashes import kill_during_writes

KILLS = 200


def run(data: Path) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        counts = kill_during_writes(Path(folder), KILLS)
    cut_off = ", ".join(f"{counts[kind]} {kind}s" for kind in ("upload", "change", "rename", "delete"))
    faults = {"lost": "Acknowledged writes lost", "half-written": "Half-written datasets", "leaked": "Leaked files"}
    yield Table(
        f"{KILLS} SIGKILLs during writes",
        "Two clients write without pause, and the server is killed 10 to 150 ms after it is ready or, every other "
        "time, after a first write has ended. After each restart "
        "every dataset is checksummed, and every item behind a name is compared with what was acknowledged. "
        f"{counts['acknowledged']:,} writes were acknowledged. The kills cut off {cut_off}; "
        f"{counts['unfinished files']} of them left unfinished files for the next start to remove. "
        "A kill keeps the page cache, so this does not test a power cut.",
        ["Fault", "Count", "Target"],
        [[title, counts[fault], f"0 {'MISSED' if counts[fault] else 'met'}"] for fault, title in faults.items()],
    )
