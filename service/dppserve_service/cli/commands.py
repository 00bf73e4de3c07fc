"""The commands and their arguments. A command loads its flags and its code only once it has been chosen."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dppserve_service.operations.table import OPERATIONS, Operation

_URL = "a server, such as http://127.0.0.1:8000; its key is read from DPPSERVE_API_KEY"
_FILE = "a file with one {} a row; - for standard input"
_SERVE_FLAGS = {
    "host": "address to listen on (127.0.0.1); any but loopback needs a key",
    "port": "port to listen on (8000)",
    "data_dir": "folder for datasets and the disk cache (./dppserve-data)",
    "store_url": "keep datasets, names and jobs in this bucket: s3://bucket/prefix",
    "redis_url": "share decompositions through this Redis",
    "workers": "server processes (1)",
}


class _Parser(argparse.ArgumentParser):
    """`add_flags` is put off until this parser is used, since flags come from the API's models, which load slowly."""

    def __init__(self, add_flags: Callable[["_Parser"], None] = lambda _: None, **settings: Any) -> None:
        super().__init__(**settings)
        self._add_flags = add_flags

    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        self._add_flags(self)
        return super().parse_known_args(*arguments, **keywords)


def make_parser() -> argparse.ArgumentParser:
    """The parser of one command line. It sets `run`, the function to call with the options."""
    parser = _Parser(prog="dppserve", description="Diverse subsets from determinantal point processes.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, meaning: str, run: Callable[[argparse.Namespace], None], **settings: Any) -> Any:
        (command := commands.add_parser(name, help=meaning, **settings)).set_defaults(command=name, run=run)
        return command

    settings = "Every setting is also an environment variable, DPPSERVE_<NAME>; docs/operations.md lists them."
    serve = add("serve", "run the HTTP service", _serve, epilog=settings)
    for name, meaning in _SERVE_FLAGS.items():
        serve.add_argument(f"--{name.replace('_', '-')}", help=meaning)
    by_command: dict[str, list[Operation]] = {}
    for operation in filter(lambda operation: operation.command, OPERATIONS):
        by_command.setdefault(operation.command.split()[0], []).append(operation)
    for name, operations in by_command.items():
        command = add(name, operations[0].summary.lower(), _lazily("compute:compute"), add_flags=_add_computing_flags)
        command.usage = "%(prog)s (FILE | --url URL --dataset NAME) [options]"
        command.description, command.epilog = f"{operations[0].summary}.", f"Example: dppserve {operations[0].command}"
        command.set_defaults(operations=operations)
    add("datasets", "list, upload and delete a server's datasets", _lazily("remote:datasets"), add_flags=_add_actions)
    copy = add("copy-to-store", "copy a data folder's datasets, names and jobs to a bucket", _copy)
    copy.add_argument("--data-dir", required=True, help="the data folder; nothing should be writing to it")
    copy.add_argument("--store-url", required=True, help="s3://bucket/prefix; the AWS_* variables say how to reach it")
    add("warm", "compile the numerical code ahead of the first use", _warm)
    add("openapi", "write the API's OpenAPI schema", _openapi)
    return parser


def _lazily(function: str) -> Callable[[argparse.Namespace], None]:
    return lambda options: resolve_name(f"{__package__}.{function}")(options)


def _add_computing_flags(parser: argparse.ArgumentParser) -> None:
    from dppserve_service.cli import flags

    is_graph = parser.get_default("command").startswith("graph")
    parser.add_argument("file", metavar="FILE", nargs="?", help=_FILE.format("edge" if is_graph else "item"))
    parser.add_argument("--json", action="store_true", help="write the API's answer in place of CSV")
    parser.add_argument("--url", help=f"compute on {_URL}")
    parser.add_argument("--dataset", metavar="NAME", help="with --url, in place of FILE: a stored dataset")
    flags.add_for_requests(parser, [each.request_model for each in parser.get_default("operations")], is_graph)


def _add_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", dest="action", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="describe every stored dataset")
    upload = actions.add_parser("upload", help="store a file and describe it", add_flags=_add_upload_flags)
    delete = actions.add_parser("delete", help="delete a dataset; given a name, that name too")
    delete.add_argument("dataset", metavar="DATASET", help="its id or name")
    for action in (listing, upload, delete):
        action.add_argument("--url", required=True, help=_URL)
    for action in (listing, upload):
        action.add_argument("--json", action="store_true", help="write JSON in place of CSV")


def _add_upload_flags(parser: argparse.ArgumentParser) -> None:
    from dppserve_service.cli import flags

    parser.add_argument("file", metavar="FILE", help=_FILE.format("item or edge"))
    parser.add_argument("--name", help="point this name at it")
    parser.add_argument("--if-dataset", metavar="ID", help="move the name only if it points at this id now")
    flags.add(parser, "how to read FILE", flags.READING)


def _serve(options: argparse.Namespace) -> None:
    # Workers are new processes, which read their settings from the environment.
    for name in _SERVE_FLAGS:
        if (value := getattr(options, name)) is not None:
            os.environ[f"DPPSERVE_{name.upper()}"] = value

    from dppserve_service.web.server import serve

    serve()


def _copy(options: argparse.Namespace) -> None:
    from dppserve_service.cli.running import running
    from dppserve_service.datasets.copying import copy_to_store

    with running() as run:
        copied = copy_to_store(Path(options.data_dir), options.store_url, run.report)
    print("Copied {datasets} datasets, {names} names and {jobs} jobs that the bucket lacked.".format_map(copied))


def _warm(options: argparse.Namespace) -> None:
    from dppserve_service.operations.warm_up import warm_up

    if not warm_up():
        sys.exit(1)


def _openapi(options: argparse.Namespace) -> None:
    from dppserve_service.web.openapi import openapi

    print(json.dumps(openapi(), indent=1))
