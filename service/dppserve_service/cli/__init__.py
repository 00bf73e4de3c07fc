"""The `dppserve` command. Commands import what they need when they run, so that each starts quickly."""

import os
import signal
import sys
from collections.abc import Sequence

from dppserve_service.cli.commands import make_parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = make_parser().parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try the pipe once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        sys.exit(f"dppserve: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}.")
    except MemoryError:
        sys.exit("dppserve: The machine has too little free memory for this. Use less data or ask for less.")
    except Exception as error:
        from pydantic import ValidationError

        from dppserve.errors import DppError
        from dppserve_service.base.errors import invalid_input

        if not isinstance(error, DppError | ValidationError):
            raise  # A fault in dppserve keeps its traceback.
        sys.exit(f"dppserve: {error if isinstance(error, DppError) else invalid_input(error.errors())}")
