"""The commands and their arguments. A command loads its flags and its code only once it has been chosen."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dppserve_service.operations.table import OPERATIONS, Operation

_URL = "a server, such as http://127.0.0.1:8000; its key is read from DPPSERVE_API_KEY"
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
    _add_serve(commands)
    by_command: dict[str, list[Operation]] = {}
    for operation in OPERATIONS:
        if operation.command:
            by_command.setdefault(operation.command.split()[0], []).append(operation)
    for name, operations in by_command.items():
        commands.add_parser(
            name,
            help=operations[0].summary.lower(),
            description=f"{operations[0].summary}.",
            usage="%(prog)s (FILE | --url URL --dataset NAME) [options]",
            epilog=f"Example: dppserve {operations[0].command}",
            add_flags=partial(_add_computing_flags, name, operations),
        )
    _add_datasets(commands.add_parser("datasets", help="list, upload and delete a server's datasets"))
    _add_copy(commands.add_parser("copy-to-store", help="copy a data folder's datasets, names and jobs to a bucket"))
    commands.add_parser("warm", help="compile the numerical code ahead of the first use").set_defaults(run=_warm)
    commands.add_parser("openapi", help="write the API's OpenAPI schema").set_defaults(run=_openapi)
    return parser


def _add_serve(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="run the HTTP service",
        epilog="Every setting is also an environment variable, DPPSERVE_<NAME>; docs/operations.md lists them.",
    )
    for name, meaning in _SERVE_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=meaning)
    parser.set_defaults(run=_serve)


def _add_computing_flags(name: str, operations: list[Operation], parser: argparse.ArgumentParser) -> None:
    from dppserve_service.cli import flags

    is_graph, fields = name.startswith("graph"), operations[0].request_model.model_fields
    own = {name: flag for each in operations for name, flag in flags.of_request(each.request_model).items()}
    _add_file(parser, "edge" if is_graph else "item", nargs="?")
    parser.add_argument("--json", action="store_true", help="write the API's answer in place of CSV")
    parser.add_argument("--url", help=f"compute on {_URL}")
    parser.add_argument("--dataset", metavar="NAME", help="with --url, in place of FILE: a stored dataset")
    flags.add(parser, "what to compute", own | (flags.SCORES if "scores" in fields else {}))
    if "values" in fields:
        flags.add(parser, "what was measured", flags.MEASURED)
    if "have" in fields:
        flags.add(parser, "what was chosen before", flags.HAVE)
    if "kernel" in fields:
        flags.add(parser, "how alike items are", flags.KERNEL)
    flags.add(parser, "how to read FILE", flags.GRAPH_READING if is_graph else flags.READING)
    parser.set_defaults(command=name, operations=operations, own_flags=own, is_graph=is_graph, scores=None)
    parser.set_defaults(run=partial(_run, "compute"))


def _add_datasets(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", dest="action", metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="describe every stored dataset")
    upload = actions.add_parser("upload", help="store a file and describe it", add_flags=_add_upload_flags)
    delete = actions.add_parser("delete", help="delete a dataset; given a name, that name too")
    delete.add_argument("dataset", metavar="DATASET", help="its id or name")
    for action in (listing, upload, delete):
        action.add_argument("--url", required=True, help=_URL)
    for action in (listing, upload):
        action.add_argument("--json", action="store_true", help="write JSON in place of CSV")
    parser.set_defaults(run=partial(_run, "datasets"))


def _add_copy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", required=True, help="the data folder; nothing should be writing to it")
    parser.add_argument(
        "--store-url", required=True, help="s3://bucket/prefix; the AWS_* variables say how to reach it"
    )
    parser.set_defaults(run=_copy)


def _add_upload_flags(parser: argparse.ArgumentParser) -> None:
    from dppserve_service.cli import flags

    _add_file(parser, "item or edge")
    parser.add_argument("--name", help="point this name at it")
    parser.add_argument("--if-dataset", metavar="ID", help="move the name only if it points at this id now")
    flags.add(parser, "how to read FILE", flags.READING)


def _add_file(parser: argparse.ArgumentParser, row: str, **settings: Any) -> None:
    parser.add_argument("file", metavar="FILE", help=f"a file with one {row} a row; - for standard input", **settings)


def _run(module: str, options: argparse.Namespace) -> None:
    resolve_name(f"dppserve_service.cli.{module}:run")(options)


def _serve(options: argparse.Namespace) -> None:
    # Workers are new processes, which read their settings from the environment.
    for name in _SERVE_FLAGS:
        if (value := getattr(options, name)) is not None:
            os.environ[f"DPPSERVE_{name.upper()}"] = value

    from dppserve_service.web.server import serve

    serve()


def _copy(options: argparse.Namespace) -> None:
    from dppserve_service.cli.progress import progress_bar
    from dppserve_service.datasets.copying import copy_to_store

    with progress_bar() as report:
        copied = copy_to_store(Path(options.data_dir), options.store_url, report)
    print("Copied {datasets} datasets, {names} names and {jobs} jobs that the bucket lacked.".format_map(copied))


def _warm(options: argparse.Namespace) -> None:
    from dppserve_service.operations.warm_up import warm_up

    if not warm_up():
        sys.exit(1)


def _openapi(options: argparse.Namespace) -> None:
    from dppserve_service.web.openapi import openapi

    print(json.dumps(openapi(), indent=1))
