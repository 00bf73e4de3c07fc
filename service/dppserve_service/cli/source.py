"""The FILE of a command, with the reading options that were typed and those that follow from its columns."""

import argparse
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dppserve_service.base.settings import Settings
from dppserve_service.cli import flags
from dppserve_service.cli.errors import CommandError, message_of
from dppserve_service.cli.progress import Report
from dppserve_service.schemas.files import FileOptions

if TYPE_CHECKING:
    from dppserve_service.cli.table import UserTable

_NAMES_SHOWN = 12


class SourceFile:
    """`table` is None unless the file is CSV or Parquet with one item's features a row."""

    def __init__(self, name: str, typed: dict[str, Any], folder: Path) -> None:
        self.path = _seekable(name, folder)
        suffix = Path(name).suffix.lower().removeprefix(".")
        self.options = FileOptions.model_validate({"format": suffix if suffix in ("npy", "parquet") else "csv"} | typed)
        self.notes: list[str] = []
        self.score_column: str | None = None
        self.table: UserTable | None = None
        if self.options.format != "npy" and self.options.kind == "features":
            from dppserve_service.cli import table  # Arrow is slow to load.

            self.table = table.UserTable(self.path, self.options, Settings(), folder)

    def choose_columns(self, options: argparse.Namespace) -> None:
        """Give a part to each column that no flag has."""
        table, reading, score = self.table, self.options, getattr(options, "score_column", None)
        if table is None:
            if score is not None:
                raise CommandError("--score-column needs a CSV or Parquet FILE of features; use --scores.")
            return
        capped = [cap["attribute"] for cap in getattr(options, "caps", None) or ()]
        reading.attribute_columns = _with(
            table.named(reading.attribute_columns), capped, table.named(reading.tag_columns)
        )
        if target := getattr(options, "target_column", None):
            reading.target_columns = _with(table.named(reading.target_columns), [target])
        lists = reading.columns, reading.attribute_columns, reading.tag_columns, reading.target_columns
        singles = [[name] for name in (reading.id_column, reading.quality_column, score) if name]
        taken = {name for names in (*lists, *singles) for name in table.named(names)}
        if reading.id_column is None and (found := table.find("id")) and found not in taken:
            reading.id_column = found
        reading.id_column = reading.id_column or None
        needs_scores = getattr(options, "command", None) == "rerank" and score is None and options.scores is None
        if needs_scores and (found := table.find("score")) and found not in taken:
            score = found
        self.score_column = score
        if not reading.columns:
            self._choose_features(table, taken | {name for name in (reading.id_column, score) if name})

    def _choose_features(self, table: "UserTable", taken: set[str]) -> None:
        numbers, text = table.split(taken)
        if not numbers:
            raise CommandError(
                f"No column is left for the features: the file has {_listed(table.names)}. Items are compared by "
                "numbers, so embed text first. If it has numbers, send delimiter, or skip_rows for a title."
            )
        # Left to itself the reader takes these too, and a long list would not fit in a URL.
        if text or self.score_column:
            self.options.columns = numbers
        scale = "" if self.options.standardize or len(numbers) == 1 else ", or even out their scales with --standardize"
        self.notes.append(f"The features are {_listed(numbers)}. Choose others with --columns{scale}.")
        if text:
            self.notes.append(f"Left out of the features, as text: {_listed(text)}.")

    def upload(self, url: str, report: Report) -> Mapping[str, Any]:
        """Store the file on a server, and return its description."""
        from dppserve_service.cli.remote import connect

        with naming_flags(), connect(url, report) as client:
            stored = client.upload_file(self.path, **self.options.model_dump(exclude_defaults=True))
        self.notes += stored["notes"]
        return stored


def read_scores(name: str, dialect: dict[str, Any], folder: Path) -> dict[str, list[Any]]:
    """The request fields `scores` and perhaps `candidates`. `dialect` holds the options for CSV files."""
    table = SourceFile(name, dialect, folder).table
    if table is None or (score := table.find("score")) is None:
        raise CommandError("--scores takes a CSV or Parquet file with a column named score, and perhaps one named id.")
    ids = table.find("id")
    if ids is None and (others := [own for own in table.names if own and own != score]):
        raise CommandError(f"The file of --scores has no column id. Rename the one that holds ids, of {others[:30]}.")
    return table.scores(score, ids)


@contextmanager
def naming_flags() -> Iterator[None]:
    """The reader's messages name the API's options; add how they are typed here."""
    try:
        yield
    except Exception as error:
        if (message := message_of(error)) is None:
            raise
        unquoted = re.sub(r"'[^']*'", "", message)
        named = [
            name for name in flags.READING if re.search(rf"\b({name}=|(in|with|send|its|see) {name}\b)", unquoted, re.I)
        ]
        named += [name for name in flags.READING if "_" in name and name in unquoted and name not in named]
        raise CommandError(message + (f" (Flags: {', '.join(map(flags.flag_of, named))}.)" if named else "")) from None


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


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
