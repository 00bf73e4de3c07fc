"""What surrounds a command's work: the one folder that it writes in, signals that stop it, and a progress bar."""

import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

_COMPILING = "compiling, for this first run only"
_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.2


class Run:
    """A temporary `folder`, and the progress so far."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.finished = folder, threading.Event()
        self._progress = ("working", 0, 0)

    def report(self, stage: str, done: int = 0, total: int = 0) -> None:
        self._progress = (stage, done, total) if done < total or not total else ("working", 0, 0)

    def report_compiling(self, begins: bool) -> None:
        self.report(_COMPILING if begins else "working")

    def seekable(self, name: str) -> Path:
        """The file `name`, or standard input for "-". Files are read more than once, so a pipe is copied."""
        if name != "-" and Path(name).is_file():
            return Path(name)
        pipe = nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb")  # noqa: SIM115
        with pipe as piped, tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as copy:
            shutil.copyfileobj(piped, copy)
        return Path(copy.name)

    def show(self) -> None:
        """After a second, draw a bar on a terminal. Anywhere else, say only that the run has to compile."""
        while not sys.stderr.isatty() and not self.finished.wait(_QUIET_SECONDS):
            if self._progress[0] == _COMPILING:
                return print(f"dppserve: {_COMPILING}", file=sys.stderr, flush=True)
        if self.finished.wait(_QUIET_SECONDS):
            return None
        from tqdm import tqdm

        with tqdm(desc="working", bar_format="{desc}", leave=False, dynamic_ncols=True) as bar:
            while not self.finished.wait(_REFRESH_SECONDS):
                bar.desc, bar.n, bar.total = self._progress
                bar.bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}" if bar.total else "{desc}: {elapsed}"
                bar.refresh()


@contextmanager
def running() -> Iterator[Run]:
    """`kill` and a closed terminal act as Ctrl-C does, so that they remove the folder too."""
    with ExitStack() as undo:
        for stop in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(stop) == signal.SIG_DFL:  # `nohup` keeps its meaning.
                undo.callback(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        run = Run(Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="dppserve-"))))
        # A thread shows the progress, so that its clock runs through long steps.
        (shower := threading.Thread(target=run.show, name="progress", daemon=True)).start()
        undo.callback(shower.join)
        undo.callback(run.finished.set)
        yield run
