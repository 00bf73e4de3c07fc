"""The `dppserve` program."""

import atexit
import gc

from dppserve_service.cli import main


def run() -> None:
    gc.set_threshold(20_000)  # Imports make many objects and few cycles; Python looks for cycles after every 700.
    atexit.register(gc.freeze)  # Python would search all that the imports made once more, as it exits.
    main()


if __name__ == "__main__":
    run()
