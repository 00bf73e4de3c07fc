"""What shows only when a command is a process of its own: imports, pipes, terminals and signals."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest

COMMAND = [sys.executable, "-m", "dppserve_service"]
ITEMS = "id,x\n" + "".join(f"é{row},{row}\n" for row in range(50))


@pytest.fixture
def process(tmp_path):
    """Options for a process whose working, home and temporary folders are one, which must be left empty."""
    places = dict.fromkeys(["HOME", "TMPDIR"], str(tmp_path))
    yield {"cwd": tmp_path, "env": os.environ | places | {"NO_PROXY": "127.0.0.1"}}
    assert list(tmp_path.iterdir()) == []


def imported_by(arguments, process):
    process["env"]["PYTHONPROFILEIMPORTTIME"] = "1"
    run = subprocess.run([*COMMAND, *arguments], input=ITEMS, capture_output=True, text=True, check=True, **process)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}


def test_the_list_of_commands_loads_no_library(process):
    loaded = imported_by(["--help"], process)
    assert "argparse" in loaded
    assert not loaded & {"numpy", "pydantic", "httpx", "dppserve"}


@pytest.mark.parametrize("command", ["sample", "rerank", "graph-sample", "datasets upload"])
def test_help_loads_no_numerical_code(process, command):
    loaded = imported_by([*command.split(), "--help"], process)
    assert "pydantic" in loaded
    assert not loaded & {"numpy", "httpx"}


def test_commands_load_only_what_they_need(process, server):
    for command in ("sample - --size 2", "rerank -"):
        first, later = (imported_by(command.split(), process) for _ in range(2))
        assert not first & {"fastapi", "httpx", "redis", "distributed"}
        assert "numba" not in later, command
    assert not imported_by(["datasets", "list", "--url", server.url], process) & {"numba", "pyarrow", "pydantic"}


def test_it_works_in_a_pipeline_in_any_locale(process):
    process["env"]["PYTHONIOENCODING"] = "ascii"
    pipeline = '"$@" sample - --size 3 --n-samples 20000 --seed 1 --id-column id --columns x | head -2'
    run = subprocess.run(["bash", "-c", pipeline, "-", *COMMAND], input=ITEMS.encode(), capture_output=True, **process)
    header, first = run.stdout.decode().splitlines()
    _, index, id_, x = first.split(",")
    assert (header, id_, x, run.stderr) == ("sample,index,id,x", f"é{index}", index, b"")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_long_work_shows_a_bar_on_a_terminal_and_can_be_stopped(process, stop):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    arguments = ["sample", "-", "--size", "5", "--method", "mcmc", "--steps", "1000000", "--n-samples", "2000"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A test run in the background ignores it.
        **process,
    ) as run:
        try:
            run.stdin.write(ITEMS.encode())
            run.stdin.close()
            shown = b""
            while b"%|" not in shown:
                assert run.poll() is None, shown
                shown += os.read(screen, 4096) if select.select([screen], [], [], 1)[0] else b""
            run.send_signal(stop)
            assert (run.wait(60), run.stdout.read()) == (130, b"")
        finally:
            run.kill()
            os.close(screen)
            os.close(terminal)
