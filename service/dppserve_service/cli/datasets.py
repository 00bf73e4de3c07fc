"""`dppserve datasets`."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from dppserve.errors import InvalidInputError
from dppserve_client import Client, ServiceError
from dppserve_service.cli import output
from dppserve_service.cli.progress import Report, progress_bar
from dppserve_service.cli.remote import connect
from dppserve_service.cli.scratch import scratch_folder

_COLUMNS = ["id", "names", "kind", "n_items", "dimension", "size_bytes", "created_at"]


def run(options: argparse.Namespace) -> None:
    with progress_bar() as report, connect(options.url, report) as client:
        if options.action == "delete":
            return _delete(client, options.dataset)
        answer: Mapping[str, Any]
        datasets: Sequence[Mapping[str, Any]]
        if options.action == "upload":
            answer = _upload(client, options, report)
            datasets, notes = [answer], answer["notes"]
        else:
            answer = client.datasets()
            datasets, notes = answer["datasets"], [f"Dataset {id_} is damaged." for id_ in answer["damaged"]]
        names = client.names()
    output.say(notes)
    if options.json:
        output.write_json(answer)
    else:
        _write(datasets, names)


def _upload(client: Client, options: argparse.Namespace, report: Report) -> Mapping[str, Any]:
    from dppserve_service.cli import flags
    from dppserve_service.cli.source import SourceFile, naming_flags

    if options.if_dataset is not None and options.name is None:
        raise InvalidInputError("--if-dataset goes with --name.")
    with scratch_folder() as folder:
        with naming_flags():
            source = SourceFile(options.file, flags.given(options, flags.READING), folder)
            source.choose_columns(options)
        stored = source.upload(options.url, report)
    if options.name is not None:
        client.set_name(options.name, stored["id"], if_dataset=options.if_dataset)
    return {**stored, "notes": source.notes}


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


def _write(datasets: Sequence[Mapping[str, Any]], names: Mapping[str, str]) -> None:
    named = ({**info, "names": " ".join(name for name in names if names[name] == info["id"])} for info in datasets)
    output.write_csv(_COLUMNS, ([info[column] for column in _COLUMNS] for info in named))
