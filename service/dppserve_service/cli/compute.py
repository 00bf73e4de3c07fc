"""The commands that compute: from flags to a request, and from its answer to output."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dppserve_service.cli import flags, output
from dppserve_service.cli.errors import CommandError
from dppserve_service.cli.progress import Report, progress_bar
from dppserve_service.cli.scratch import scratch_folder
from dppserve_service.operations.table import Operation

if TYPE_CHECKING:
    from dppserve_service.cli.source import SourceFile

_ESTIMATE = ["total", "mean", "standard_error", "low", "high"]
_DIALECT: flags.Flags = {name: {} for name in ("delimiter", "decimal", "encoding", "trim")}


def run(options: argparse.Namespace) -> None:
    operation, fields = _request(options)
    with scratch_folder() as folder, progress_bar() as report:
        source, score_column = _read_files(options, fields, folder)
        for name in getattr(options, "have_from", None) or ():
            from dppserve_service.cli.source import read_ids

            fields["have"] = [*fields.get("have", ()), *read_ids(name, folder)]
        guessed = _guess_score_type(score_column, fields)
        if source is not None and options.url is None:
            from dppserve_service.cli.local import compute

            answer = compute(operation, fields, source, folder, report)
        else:
            answer = _ask_server(options, operation.path, fields, source, report)
        answer["notes"] = [*(source.notes if source else ()), *guessed, *answer["notes"]]
        table = None if options.json else _table(answer, source)
    output.say([*answer["notes"], *_remarks(answer, options)])
    if table is None:
        output.write_json(answer)
    else:
        output.write_csv(*table)


def _request(options: argparse.Namespace) -> tuple[Operation, dict[str, Any]]:
    if (options.file is None) == (options.dataset is None):
        raise CommandError("Name one source of data: a FILE, or --dataset with --url.")
    if options.dataset is not None:
        if options.url is None:
            raise CommandError("--dataset needs --url, the server that stores it.")
        for name in flags.given(options, flags.READING | {"score_column": {}}):
            if not (options.scores or vars(options).get("measured")) or name not in _DIALECT:
                raise CommandError(f"{flags.flag_of(name)} applies to a FILE, not to --dataset.")
    if len(flags.given(options, flags.SCORES)) > 1:
        raise CommandError("Give either --score-column or --scores.")
    fields = flags.given(options, options.own_flags)
    if kernel := flags.given(options, flags.KERNEL):
        fields["kernel"] = {"type" if name == "kernel" else name: value for name, value in kernel.items()}
    if "size" in fields and "expected_size" in fields:
        raise CommandError("Give either --size or --expected-size.")
    if "size" not in fields and "chain" in fields:
        raise CommandError("--chain needs --size.")
    # `sample` has two calls: the first takes a size, and the last does not.
    return options.operations[0 if "size" in fields else -1], fields


def _read_files(
    options: argparse.Namespace, fields: dict[str, Any], folder: Path
) -> tuple["SourceFile | None", str | None]:
    """Open FILE, and add any scores or measurements to `fields`. Also returns the name of the column of scores."""
    measured = vars(options).get("measured")
    if options.file is None and options.scores is None and measured is None:
        return None, None
    from dppserve_service.cli.source import SourceFile, naming_flags, read_measured, read_scores

    source, column, typed = None, None, flags.given(options, flags.READING)
    with naming_flags():
        if options.scores is not None:
            column, scored = read_scores(options.scores, flags.given(options, _DIALECT), folder)
            fields |= scored
        if measured is not None:
            fields |= read_measured(measured, options.value_column, flags.given(options, _DIALECT), folder)
        if options.file is not None:
            source = SourceFile(options.file, typed | ({"kind": "graph"} if options.is_graph else {}), folder)
            source.choose_columns(options)
            if source.table and source.score_column:
                fields |= source.table.scores(column := source.score_column)
    return source, column


def _guess_score_type(column: str | None, fields: dict[str, Any]) -> list[str]:
    """Unless told otherwise, read a column that is named a distance as one. Returns the note on that."""
    if column is None or "score_type" in fields or not re.search("dist(ance)?s?$", column.lower()):
        return []
    fields["score_type"] = "distance"
    return [f"Column {column!r} was read with --score-type distance. If higher is better, add --score-type similarity."]


def _ask_server(
    options: argparse.Namespace, path: str, fields: dict[str, Any], source: "SourceFile | None", report: Report
) -> dict[str, Any]:
    from dppserve_service.cli.remote import connect

    dataset = options.dataset
    if source is not None:
        dataset = source.upload(options.url, report)["id"]
        source.notes.append(f"The server keeps the data as dataset {dataset}.")
    with connect(options.url, report) as client:
        return client.post(path, dataset, **fields)


def _table(answer: dict[str, Any], source: "SourceFile | None") -> tuple[list[str], list[list[Any]]]:
    """The answer's columns, then the file's own, renamed where a name is in use."""
    if "standard_error" in answer:
        return _ESTIMATE, [[answer[name] for name in _ESTIMATE]]
    if "settings" in answer:
        return output.settings_table(answer)
    columns = output.columns_of(answer)
    names, rows = list(columns), [list(row) for row in zip(*columns.values(), strict=True)]
    if source is None or source.table is None:
        return names, rows
    own = source.table.names
    parts = {"id": None if source.id_place is None else own[source.id_place], "score": source.score_column}
    repeated = {name for part, name in parts.items() if name and name.lower() == part and part in names}
    shown = [column for column, name in enumerate(own) if name not in repeated and (name or not column)]
    for column in shown:
        name = own[column] or "label"
        while name in names or (name != own[column] and name in own):
            name = f"file_{name}"
        names.append(name)
    cells = source.table.rows(set(columns["id"]), source.id_place, shown)
    return names, [row + cells.get(id_, [None] * len(shown)) for row, id_ in zip(rows, columns["id"], strict=True)]


def _remarks(answer: dict[str, Any], options: argparse.Namespace) -> list[str]:
    """What CSV has no column for."""
    remarks = []
    if not answer["exact"]:
        remarks.append(f"This answer is approximate (method {answer['method']}).")
    if "seed" in answer and options.seed is None:
        remarks.append(f"To draw the same items again, add --seed {answer['seed']}.")
    if best := answer.get("recommended"):
        remarks.append(f"Best by {answer['metric']}: --strategy {best['strategy']} --diversity {best['diversity']:g}")
    if getattr(options, "min_relevance", None) is not None:
        remarks.append(f"The diversity is {answer['diversity']:g}.")
    if answer.get("mean_distance") is not None:
        ours, uniform = answer["mean_distance"], answer["uniform_mean_distance"]
        remarks.append(f"The mean distance to a chosen item is {ours:.3g}; a uniform draw leaves {uniform:.3g}.")
    if "duplicates" in answer:
        remarks.append(f"Kept {len(answer['ids']):,} and dropped {len(answer['duplicates']):,}; --json lists those.")
    for order, metrics in answer.get("metrics", {}).items():
        remarks.append(f"{order}: " + ", ".join(f"{name} {value}" for name, value in metrics.items()))
    return remarks
