"""The `dppserve` program."""

import atexit
import gc

from dppserve_service.cli import main
from dppserve_service.process.garbage import collect_garbage_seldom


def run() -> None:
    collect_garbage_seldom()
    atexit.register(gc.freeze)  # Python would search all that the imports made once more, as it exits.
    main()


if __name__ == "__main__":
    run()
