"""`dppserve serve` and `dppserve warm`."""

import argparse
import os
import sys
from typing import Any

_FLAGS = {
    "host": "address to listen on (127.0.0.1); any but loopback needs a key",
    "port": "port to listen on (8000)",
    "data_dir": "folder for datasets and the disk cache (./dppserve-data)",
    "redis_url": "share decompositions through this Redis",
    "workers": "server processes (1)",
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="run the HTTP service",
        epilog="Every setting is also an environment variable, DPPSERVE_<NAME>; docs/operations.md lists them.",
    )
    for name, meaning in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=meaning)
    parser.set_defaults(run=_serve)
    commands.add_parser("warm", help="compile the numerical code ahead of the first use").set_defaults(run=_warm)


def _serve(options: argparse.Namespace) -> None:
    # Workers are new processes, which read their settings from the environment.
    for name in _FLAGS:
        if (value := getattr(options, name)) is not None:
            os.environ[f"DPPSERVE_{name.upper()}"] = value

    from dppserve_service.web.server import serve

    serve()


def _warm(options: argparse.Namespace) -> None:
    from dppserve_service.operations.warm_up import warm_up

    if not warm_up():
        sys.exit(1)
