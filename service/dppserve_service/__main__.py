"""The `dppserve` program."""

import atexit
import gc
import sys

from dppserve_service.cli import main


class _NoPandas:
    """pyarrow imports pandas wherever it is installed. No command needs it, and it would double a command's time."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def run() -> None:
    gc.set_threshold(500_000)  # Imports make many objects and few cycles; Python looks for cycles after every 700.
    atexit.register(gc.freeze)  # Python would search all that the imports made once more, as it exits.
    if sys.argv[1:2] != ["serve"]:
        sys.meta_path.insert(0, _NoPandas)
    main()


if __name__ == "__main__":
    run()
