"""The commands that compute: from flags to a request, and from its answer to output."""

import argparse
import re
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import orjson

from dppserve.errors import InvalidInputError
from dppserve.runtime import sparing_numba
from dppserve_service.base.settings import Settings
from dppserve_service.cli import flags, output
from dppserve_service.cli.running import Run, running
from dppserve_service.cli.source import SourceFile, read_ids, read_measured, read_scores
from dppserve_service.datasets.part import read_part
from dppserve_service.ingest.reading import write_file
from dppserve_service.operations.context import context_of
from dppserve_service.operations.plan import require_memory, require_samples, to_json
from dppserve_service.operations.table import Operation
from dppserve_service.process.workspaces import Workspaces

_DIALECT = ("delimiter", "decimal", "encoding", "trim")

_Fields = dict[str, Any]


def compute(options: argparse.Namespace) -> None:
    (operation, fields), csv = _request(options), output.Csv()
    with running() as run, sparing_numba(run.report_compiling):
        with flags.naming_flags():
            source, score, notes = _read_files(options, fields, run)
        if source and options.url is None:
            answer, found = _work_here(operation, fields, source, run)
        else:
            answer, found = _ask_server(operation, fields, source, run, options)
        if source:
            notes[:0] = flags.reading_notes(found, source.upload.options)
        if source and options.url:
            notes.append(f"The server keeps the data as dataset {found['id']}.")
        answer["notes"][:0] = notes
        table = None if options.json else _table(answer, source, found, score, csv)
    output.say([*answer["notes"], *output.remarks(answer, fields)])
    return output.write_json(answer) if table is None else csv.write(*table)


def _request(options: argparse.Namespace) -> tuple[Operation, _Fields]:
    if (options.file is None) == (options.dataset is None):
        raise InvalidInputError("Name one source of data: a FILE, or --dataset with --url.")
    if options.dataset is not None:
        if options.url is None:
            raise InvalidInputError("--dataset needs --url, the server that stores it.")
        for name in flags.given(options, [*flags.READING, "score_column"]):
            if not flags.given(options, ["scores", "measured"]) or name not in _DIALECT:
                raise InvalidInputError(f"{flags.flag_of(name)} applies to a FILE, not to --dataset.")
    for pair in [("score_column", "scores"), ("size", "expected_size")]:
        if len(flags.given(options, pair)) > 1:
            raise InvalidInputError("Give either {} or {}.".format(*map(flags.flag_of, pair)))
    fields = flags.given(options, options.own_flags)
    if kernel := flags.given(options, flags.KERNEL):
        fields["kernel"] = {"type" if name == "kernel" else name: value for name, value in kernel.items()}
    if "size" not in fields and "chain" in fields:
        raise InvalidInputError("--chain needs --size.")
    # `sample` has two calls: the first takes a size, and the last does not.
    return options.operations[0 if "size" in fields else -1], fields


def _read_files(options: argparse.Namespace, fields: _Fields, run: Run) -> tuple[Any, str | None, list[str]]:
    """Add to `fields` what comes from files. Returns FILE, the name of its column of scores, and any note."""
    typed, dialect = vars(options), flags.given(options, _DIALECT)
    source = score = own_score = None
    if typed.get("scores"):
        score, scored = read_scores(SourceFile(options.scores, dialect, run))
        fields |= scored
    if typed.get("measured"):
        fields |= read_measured(SourceFile(options.measured, dialect, run), options.value_column)
    for name in typed.get("have_from") or ():
        fields["have"] = [*fields.get("have", ()), *read_ids(SourceFile(name, {"header": True}, run))]
    if options.file is not None:
        kind = {"kind": "graph"} if options.command.startswith("graph") else {}
        source = SourceFile(options.file, flags.given(options, flags.READING) | kind, run)
        if own_score := source.set_aside(options):
            fields["scores"] = source.numbers(score := own_score)
    if not score or "score_type" in fields or not re.search("dist(ance)?s?$", score.lower()):
        return source, own_score, []
    fields["score_type"] = "distance"
    note = f"Column {score!r} was read with --score-type distance. If higher is better, add --score-type similarity."
    return source, own_score, [note]


def _work_here(operation: Operation, fields: _Fields, source: SourceFile, run: Run) -> tuple[_Fields, _Fields]:
    """The answer that a server would give, within a job's limits; and how the file was read."""
    request = operation.request_model.model_validate(fields | {"dataset": "file"})
    settings = Settings(data_dir=run.folder, disk_cache_bytes=0, redis_url=None, dask_scheduler=None, workers=1)
    require_samples(settings, fields.get("n_samples", 1))
    with closing(Workspaces(settings)) as workspaces, workspaces.for_job(run.report).active():
        run.report("reading")
        with flags.naming_flags():
            part, reading = write_file(source.upload, source.table)
        dataset = read_part(part, verify=False)
        dataset.reading = reading
        run.report("working")
        with context_of(dataset, settings) as context:
            require_memory(settings, plan := operation.plan(context, request))
            return orjson.loads(to_json(plan.run())), vars(source.upload.findings)


def _ask_server(
    operation: Operation, fields: _Fields, source: SourceFile | None, run: Run, options: argparse.Namespace
) -> tuple[_Fields, _Fields]:
    from dppserve_service.cli.remote import connect, upload

    stored = upload(source.upload.path, source.upload.options, options.url, run) if source else {"id": options.dataset}
    with connect(options.url, run) as client:
        return client.post(operation.path, stored["id"], **fields), stored


def _table(
    answer: _Fields, source: SourceFile | None, found: _Fields, score: str | None, csv: output.Csv
) -> tuple[list[str], Iterable[str]]:
    """The names and lines of the answer's columns, then of the file's own, renamed where a name is in use."""
    columns = output.columns_of(answer)
    names, lines = list(columns), map(csv.line, zip(*columns.values(), strict=True))
    if source is None or not source.names or "id" not in names:
        return names, lines
    own, id_place = source.names, [place for place, column in enumerate(found["reading"]) if column["role"] == "id"]
    parts = {"id": own[id_place[0]] if id_place else None, "score": score}
    repeated = {name for part, name in parts.items() if name and name.lower() == part and part in names}
    if not (shown := [column for column, name in enumerate(own) if name not in repeated and (name or not column)]):
        return names, lines
    for column in shown:
        name = own[column] or "label"
        while name in names or (name != own[column] and name in own):
            name = f"file_{name}"
        names.append(name)
    cells, blanks = source.lines(set(columns["id"]), id_place, shown, csv), "," * (len(shown) - 1)
    return names, (f"{line},{cells.get(id_, blanks)}" for line, id_ in zip(lines, columns["id"], strict=True))
