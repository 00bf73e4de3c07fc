"""The `dppserve` program. What it changes here suits a process that may last only a fraction of a second."""

import gc
import os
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
    # Python maps memory for its calls 16 KB at a time, and unmaps it at once, so a loop at the edge of a piece spends
    # its time in the system. A frame of just over 512 KB takes a piece of 1 MB, and all deeper calls fit in the rest.
    main.__code__ = main.__code__.replace(co_stacksize=1 << 16)
    if sys.argv[1:2] == ["serve"]:
        return main()
    sys.meta_path.insert(0, _NoPandas)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # It would search every installed package for them.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # Idle threads spin for 2^20 cycles, not 2^26.
    main()
    os._exit(0)  # Python would take apart all that the imports made.


if __name__ == "__main__":
    run()
