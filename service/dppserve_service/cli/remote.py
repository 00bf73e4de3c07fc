"""Commands with `--url`: their connection, and `dppserve datasets`."""

import argparse
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from dppserve.errors import InvalidInputError
from dppserve_client import AccessError, Client, ServiceError
from dppserve_service.cli import output
from dppserve_service.cli.running import Run, running

_KEY = "DPPSERVE_API_KEY"
_COLUMNS = ["id", "names", "kind", "n_items", "dimension", "size_bytes", "created_at"]


@contextmanager
def connect(url: str, run: Run) -> Iterator[Client]:
    """A client whose errors become the command's. The key is no flag, which other users could read in `ps`."""
    try:
        client = Client(url, api_key=os.environ.get(_KEY), progress=run.report)
    except (ValueError, httpx.InvalidURL) as error:
        raise InvalidInputError(f"--url or {_KEY} cannot be used: {error}") from None
    try:
        with client:
            yield client
    except ServiceError as error:
        advice = f" This command reads the key from {_KEY}." if isinstance(error, AccessError) else ""
        raise InvalidInputError(error.detail + advice) from None
    except httpx.InvalidURL as error:
        raise InvalidInputError(f"The request does not fit in a URL ({error}); name fewer columns.") from None
    except httpx.HTTPError as error:
        raise InvalidInputError(f"The server at --url gave no answer: {str(error) or type(error).__name__}") from None


def upload(path: Any, options: Any, url: str, run: Run) -> dict[str, Any]:
    """Store a file on a server, and return its description."""
    from dppserve_service.cli.flags import naming_flags

    with naming_flags(), connect(url, run) as client:
        return dict(client.upload_file(path, **options.model_dump(exclude_defaults=True)))


def datasets(options: argparse.Namespace) -> None:
    with running() as run, connect(options.url, run) as client:
        if options.action == "delete":
            return _delete(client, options.dataset)
        answer: Mapping[str, Any] = client.datasets() if options.action == "list" else _store(client, options, run)
        names = client.names()
    output.say(answer.get("notes") or [f"Dataset {id_} is damaged." for id_ in answer.get("damaged", ())])
    if options.json:
        return output.write_json(answer)
    csv, infos = output.Csv(), answer.get("datasets", [answer])
    named = (info | {"names": " ".join(name for name in names if names[name] == info["id"])} for info in infos)
    return csv.write(_COLUMNS, (csv.line(info[column] for column in _COLUMNS) for info in named))


def _store(client: Client, options: argparse.Namespace, run: Run) -> dict[str, Any]:
    from dppserve_service.cli import flags

    if options.if_dataset is not None and options.name is None:
        raise InvalidInputError("--if-dataset goes with --name.")
    reading = flags.file_options(options.file, flags.given(options, flags.READING))
    stored = upload(run.seekable(options.file), reading, options.url, run)
    if options.name is not None:
        client.set_name(options.name, stored["id"], if_dataset=options.if_dataset)
    return stored | {"notes": flags.reading_notes(stored, reading)}


def _delete(client: Client, reference: str) -> None:
    """A name goes first, since it holds its dataset, and comes back if the dataset cannot go."""
    names = client.names()
    if reference not in names or list(names.values()).count(names[reference]) > 1:
        return client.delete_dataset(reference)
    client.delete_name(reference)
    try:
        client.delete_dataset(names[reference])
    except ServiceError:
        client.set_name(reference, names[reference])
        raise
