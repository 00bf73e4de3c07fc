"""The FILE of a command, with the reading options that were typed and those that follow from its columns."""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dppserve_service.base.settings import Settings
from dppserve_service.cli import flags, output
from dppserve_service.cli.errors import CommandError, message_of
from dppserve_service.cli.progress import Report
from dppserve_service.disk.scratch import Scratch
from dppserve_service.ingest.formats import with_format
from dppserve_service.ingest.upload import Findings, Upload
from dppserve_service.schemas.files import FileOptions

if TYPE_CHECKING:
    from dppserve_service.cli.table import UserTable


class SourceFile:
    """`table` is None unless the file has columns, and one item's features a row."""

    def __init__(self, name: str, typed: dict[str, Any], folder: Path) -> None:
        self.path = _seekable(name, folder)
        self.options = FileOptions.model_validate({"filename": Path(name).name} | typed)
        self.notes: list[str] = []
        self.score_column: str | None = None
        #: The position of the column of ids, once the file has been read.
        self.id_place: int | None = None
        self.table: UserTable | None = None
        scratch = Scratch(Path(tempfile.mkdtemp(dir=folder)))
        upload = with_format(Upload(self.path, None, self.options, Settings(), scratch, Findings()))
        if upload.options.format not in ("npy", "mtx") and upload.options.kind in (None, "features"):
            from dppserve_service.cli import table  # Arrow is slow to load.

            self.table = table.UserTable(upload)

    def choose_columns(self, options: argparse.Namespace) -> None:
        """Set aside the columns that the command itself names: scores, a target, and the labels of its rules."""
        table, reading, score = self.table, self.options, getattr(options, "score_column", None)
        if table is None:
            if score is not None:
                raise CommandError("--score-column needs a FILE with columns, and one item a row; use --scores.")
            return
        rules = [
            rule for own in vars(options).values() if isinstance(own, list) for rule in own if isinstance(rule, dict)
        ]
        if labels := [
            name for name in (*(rule.get("attribute") for rule in rules), vars(options).get("strata")) if name
        ]:
            found = [] if reading.columns else [table.names[column] for column in table.roles.tags]
            tags = table.named(reading.tag_columns) + found
            reading.attribute_columns = _with(table.named(reading.attribute_columns), labels, tags)
        numbers = (vars(options).get(f"{part}_column") for part in ("target", "weight", "sensitivity"))
        reading.target_columns = _with(table.named(reading.target_columns), [name for name in numbers if name])
        scored = any(vars(options).get(name) for name in ("scores", "query", "query_row", "query_text"))
        if getattr(options, "command", None) == "rerank" and score is None and not scored:
            lists = reading.columns, reading.ignore_columns, reading.attribute_columns, reading.target_columns
            taken = {reading.id_column, reading.quality_column, *(own for names in lists for own in table.named(names))}
            score = None if (found_score := table.find_score()) in taken else found_score
        self.score_column = score
        if score is not None and not reading.columns:
            reading.ignore_columns = _with(table.named(reading.ignore_columns), table.named([score]))

    def take_in(self, found: Mapping[str, Any]) -> None:
        """Hear how the file was read: `found` has the fields of an upload's answer."""
        roles = [column["role"] for column in found["reading"] or ()]
        self.id_place = roles.index("id") if "id" in roles else None
        if self.table and not self.options.columns and "text" not in roles:
            from dppserve.tables import listed

            self.notes.append(f"The features are {listed(found['columns'])}. Choose others with --columns.")
        self.notes += map(_with_flags, found["notes"])

    def upload(self, url: str, report: Report) -> Mapping[str, Any]:
        """Store the file on a server, and return its description."""
        from dppserve_service.cli.remote import connect

        with naming_flags(), connect(url, report) as client:
            stored = client.upload_file(self.path, **self.options.model_dump(exclude_defaults=True))
        self.take_in(stored)
        return stored


def read_scores(name: str, dialect: dict[str, Any], folder: Path) -> tuple[str, dict[str, list[Any]]]:
    """The column of scores, and the request fields `scores` and perhaps `candidates`. `dialect` is for CSV files."""
    table = SourceFile(name, dialect, folder).table
    if table is None or (score := table.find_score() or table.find("distance")) is None:
        raise CommandError("--scores takes a table with a column named score, and perhaps one named id.")
    ids = table.find("id") or table.find("_id")
    if ids is None and (others := [own for own in table.names if own and own != score]):
        raise CommandError(f"The file of --scores has no column id. Rename the one that holds ids, of {others[:30]}.")
    return score, table.scores(score, ids)


def read_measured(name: str, value_column: str, dialect: dict[str, Any], folder: Path) -> dict[str, list[Any]]:
    """The request fields `sample`, `weights` and `values`."""
    table = SourceFile(name, dialect, folder).table
    if table is None or (ids := table.find("id")) is None or (weight := table.find("weight")) is None:
        raise CommandError("--measured takes a table with the columns id and weight, as `dppserve coreset` writes it.")
    if (value := table.find(value_column)) is None:
        raise CommandError(f"The file of --measured has no column {value_column!r}; name it with --value-column.")
    sample = [output.unmarked(id_) for id_ in table.ids(ids)]
    return {"sample": sample, "weights": table.scores(weight)["scores"], "values": table.scores(value)["scores"]}


def read_ids(name: str, folder: Path) -> list[str]:
    """The column id of a table. The mark that an output puts before a formula is taken off again."""
    table = SourceFile(name, {"header": True}, folder).table
    if table is None or (column := table.find("id")) is None:
        raise CommandError(f"--have-from takes a table with a column named id, which {name} lacks.")
    return [output.unmarked(id_) for id_ in table.ids(column)]


@contextmanager
def naming_flags() -> Iterator[None]:
    """The reader's messages name the API's options; add how they are typed here."""
    try:
        yield
    except Exception as error:
        if (message := message_of(error)) is None:
            raise
        raise CommandError(_with_flags(message)) from None


def _with_flags(message: str) -> str:
    unquoted = re.sub(r"'[^']*'", "", message)
    forms = {name: name if "_" in name else rf"\b({name}=|(in|with|send|its|see) {name}\b)" for name in flags.READING}
    named = [name for name, form in forms.items() if re.search(form, unquoted, re.I)]
    typed = (
        f"no_{name}" if f"{name}=false" in unquoted and "action" in flags.READING[name] else name for name in named
    )
    return message + (f" (Flags: {', '.join(map(flags.flag_of, typed))}.)" if named else "")


def _seekable(name: str, folder: Path) -> Path:
    """Files are read more than once, so a pipe is copied first."""
    if name != "-" and Path(name).is_file():
        return Path(name)
    copy = folder / f"pipe-{len(list(folder.iterdir()))}"
    with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def _with(names: list[str], more: Sequence[str], unless: Sequence[str] = ()) -> list[str]:
    return list(dict.fromkeys([*names, *(name for name in more if name not in unless)]))
