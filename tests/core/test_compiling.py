"""The cache of machine code, as separate processes see it in a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dppserve
from dppserve.runtime.compiling import compiled

IMPORT = f"from {compiled.__module__} import compiled\n"
CALLER = IMPORT + "from dppserve.first import first\nfrom app.second import second\n"
CALLER += "@compiled\ndef total():\n    return first() + second()\n"
PROGRAM = "from app.caller import total; print(total(), sum(total.dispatcher.stats.cache_hits.values()))"


def define(path, value):
    path.write_text(f"{IMPORT}@compiled\ndef {path.stem}():\n    return {value}\n")


@pytest.fixture
def run(tmp_path):
    """Gives what `total` returns in a new process, and whether its code came from the cache."""
    shutil.copytree(Path(dppserve.__file__).parent, tmp_path / "dppserve", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").touch()
    (tmp_path / "app/caller.py").write_text(CALLER)
    define(tmp_path / "dppserve/first.py", 1)
    define(tmp_path / "app/second.py", 10)

    def run(program=PROGRAM, **places):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | places
        output = subprocess.check_output([sys.executable, "-Bc", program], cwd=tmp_path, env=environment)
        return tuple(map(int, output.split()))

    return run


def test_a_changed_callee_in_either_package_is_compiled_again(run, tmp_path):
    assert run() == (11, False)
    define(tmp_path / "dppserve/first.py", 2)
    assert run() == (12, False)
    define(tmp_path / "app/second.py", 20)
    assert run() == (22, False)
    assert run() == (22, True)
    files = list((tmp_path / "cache").iterdir())
    assert len(files) == 1  # The callees are inside it.
    for file in files:
        os.truncate(file, 200)
    assert run() == (22, False)


def test_loops_run_with_nowhere_to_write(run):
    assert run(NUMBA_CACHE_DIR="/dev/null/a", XDG_CACHE_HOME="/dev/null/b") == (11, False)


SPARING = """
import sys
import numpy as np
from app.caller import total
from app.halves import halves
from dppserve.runtime import frozen, sparing_numba

with sparing_numba(lambda _: None):
    for values in (np.arange(6.0), np.arange(6, dtype="f4"), frozen(np.arange(6.0)), np.arange(12.0)[::2] / 2):
        assert halves(values).low.tolist() == [0, 1, 2] and halves(values).high.dtype == values.dtype
    try:
        halves(np.ones(1))
    except ValueError as error:
        print(total(), int("numba" in sys.modules), len(str(error)))
"""
HALVES = """
from collections import namedtuple
Halves = namedtuple("Halves", "low high")
@compiled
def halves(values):
    if len(values) % 2:
        raise ValueError("odd")
    return Halves(values[: len(values) // 2].copy(), values[len(values) // 2 :])
"""


def test_cached_loops_run_without_numba_until_a_source_changes(run, tmp_path):
    (tmp_path / "app/halves.py").write_text(IMPORT + HALVES)
    assert run(SPARING) == (11, True, 3)
    assert run(SPARING) == (11, False, 3)
    for file in (tmp_path / "cache").glob("total-*"):
        os.truncate(file, 200)
    assert run(SPARING) == (11, True, 3)  # Numba starts after code has been linked without it.
    define(tmp_path / "dppserve/first.py", 2)
    assert run(SPARING) == (12, True, 3)
