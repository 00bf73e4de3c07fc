"""The `dppserve` command. Commands import what they need when they run, so that each starts quickly."""

import os
import signal
import sys
from collections.abc import Sequence

from dppserve_service.cli.commands import make_parser
from dppserve_service.cli.errors import message_of


def main(arguments: Sequence[str] | None = None) -> None:
    options = make_parser().parse_args(arguments)
    try:
        options.run(options)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try the pipe once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if (message := message_of(error)) is None:
            raise
        sys.exit(f"dppserve: {message}")
