"""The files of a command: the columns that its flags name, and the chosen rows as they stand."""

import argparse
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dppserve import tables
from dppserve.errors import InvalidInputError
from dppserve.runtime import cached_property
from dppserve_service.base.limits import MIB
from dppserve_service.base.settings import Settings
from dppserve_service.cli import flags, output
from dppserve_service.cli.running import Run
from dppserve_service.disk.scratch import Scratch
from dppserve_service.ingest.reading import open_table
from dppserve_service.ingest.upload import Upload

# A command goes through its file up to three times: for scores, for features, and for the rows that it writes.
_HELD_BYTES = 256 * MIB


class SourceFile:
    """`names` are the file's columns; none unless it is a table with one item's features a row."""

    def __init__(self, name: str, typed: dict[str, Any], run: Run) -> None:
        path, scratch = run.seekable(name), Scratch(Path(tempfile.mkdtemp(dir=run.folder)))
        self.upload = Upload(path, path.stat().st_size, flags.file_options(name, typed), Settings(), scratch)
        self.table: Any = open_table(self.upload)
        self.names: list[str] = []
        if self.table and self.upload.options.kind in (None, "features"):
            self.names = self.table.head.names
            self.table.hold(_HELD_BYTES)

    def find(self, *wanted: str) -> str | None:
        """The first of these columns that there is, in any case."""
        found = (own for name in wanted for own in sorted(self.names, key=name.__ne__) if name in (own, own.lower()))
        return next(found, None)

    def find_score(self) -> str | None:
        """The column called score, or else a search engine's own: a score before a distance."""
        if found := self.find("score"):
            return found
        return min((self.names[own] for own in self._roles.scores), key=lambda name: "distance" in name, default=None)

    def numbers(self, name: str) -> list[float]:
        [place] = self.table.head.positions([name])
        return [own for batch in self.table.read([place], [], []) for own in batch[place].finite_numbers().tolist()]

    def ids(self, name: str) -> list[str]:
        [place] = self.table.head.positions([name])
        return [id_ for batch in self.table.read([], [place], []) for id_ in batch[place].ids().to_pylist()]

    def set_aside(self, options: argparse.Namespace) -> str | None:
        """Take from the features what the command names: labels of rules, a target, and scores. Returns the last."""
        typed, reading, score = vars(options), self.upload.options, vars(options).get("score_column")
        if not self.names:
            if score is not None:
                raise InvalidInputError("--score-column needs a FILE with columns, and one item a row; use --scores.")
            return None
        rules = [rule for own in typed.values() if isinstance(own, list) for rule in own if isinstance(rule, dict)]
        if labels := [name for name in (*(rule.get("attribute") for rule in rules), typed.get("strata")) if name]:
            tags = self._with(reading.tag_columns, (self.names[own] for own in self._roles.tags if not reading.columns))
            reading.attribute_columns = self._with(
                reading.attribute_columns, (own for own in labels if own not in tags)
            )
        numbers = (typed.get(f"{part}_column") for part in ("target", "weight", "sensitivity"))
        reading.target_columns = self._with(reading.target_columns, numbers)
        if options.command == "rerank" and not any(map(typed.get, ("scores", "query", "query_row", "query_text"))):
            lists = reading.columns, reading.ignore_columns, reading.attribute_columns, reading.target_columns
            taken = {reading.id_column, reading.quality_column, *(own for names in lists for own in self._with(names))}
            score = score or (None if (found := self.find_score()) in taken else found)
        if not reading.columns:
            reading.ignore_columns = self._with(reading.ignore_columns, [score])
        return score

    def lines(self, ids: Collection[str], id_place: list[int], columns: list[int], csv: output.Csv) -> dict[str, str]:
        """As CSV, the `columns` of the items with these ids, which are at `id_place` or else are row numbers."""
        found, first = dict[str, str](), 0
        for batch in self.table.read([], id_place, [], columns):
            numbers = range(first, first := first + len(batch))
            own = batch[id_place[0]].ids().to_pylist() if id_place else list(map(str, numbers))
            if (chosen := np.array([id_ in ids for id_ in own])).any():
                rows = _csv_lines(batch.only(chosen), columns, csv)
                found.update(zip(filter(ids.__contains__, own), rows, strict=True))
            if len(found) == len(ids):
                break
        return found

    @cached_property
    def _roles(self) -> "tables.Roles":
        """What the rule makes of the columns, with no options. Any fault is named when the file is read with them."""
        with suppress(InvalidInputError):
            return tables.roles_of(self.table.head, tables.Choices())
        return tables.Roles()

    def _with(self, typed: list[str], more: Iterable[str | None] = ()) -> list[str]:
        """The names that were `typed`, perhaps with commas, and then any `more` that are new."""
        return list(
            dict.fromkeys([*(self.names[own] for own in self.table.head.positions(typed)), *filter(None, more)])
        )


def read_scores(file: SourceFile) -> tuple[str, dict[str, list[Any]]]:
    """The column of scores, and the request fields `scores` and perhaps `candidates`."""
    if not file.names or (score := file.find_score() or file.find("distance")) is None:
        raise InvalidInputError("--scores takes a table with a column named score, and perhaps one named id.")
    if (ids := file.find("id", "_id")) is None and (others := [own for own in file.names if own and own != score]):
        raise InvalidInputError(f"The file of --scores has no column id. Rename the one with ids, of {others[:30]}.")
    return score, {"scores": file.numbers(score)} | ({"candidates": file.ids(ids)} if ids else {})


def read_measured(file: SourceFile, value_column: str) -> dict[str, list[Any]]:
    """The request fields `sample`, `weights` and `values`."""
    if not file.find("id") or (weight := file.find("weight")) is None:
        raise InvalidInputError("--measured takes a table with the columns id and weight, as `coreset` writes it.")
    if (value := file.find(value_column)) is None:
        raise InvalidInputError(f"The file of --measured has no column {value_column!r}; name it with --value-column.")
    return {"sample": read_ids(file), "weights": file.numbers(weight), "values": file.numbers(value)}


def read_ids(file: SourceFile) -> list[str]:
    """The column id of an earlier output, without the marks that it put before formulas."""
    if (column := file.find("id")) is None:
        name = file.upload.options.filename
        raise InvalidInputError(f"--have-from takes a table with a column named id, which {name} lacks.")
    return list(map(output.unmarked, file.ids(column)))


def _csv_lines(batch: "tables.Batch", columns: list[int], csv: output.Csv) -> Iterator[str]:
    """Arrow joins the cells. Only a row in which one may need quotes or a mark goes cell by cell."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from dppserve_service.ingest.table import shown

    typed = (batch[column] for column in columns)
    cells = [own.cells if own.cells.type == pa.string() else shown(own).cast(pa.string()) for own in typed]
    lines = batch[columns[0]].strings(pc.binary_join_element_wise(*cells, ",", null_handling="replace"))
    are_plain = pc.match_substring_regex(lines, output.PLAIN_LINE).to_pylist()
    for row, (line, is_plain) in enumerate(zip(lines.to_pylist(), are_plain, strict=True)):
        yield line if is_plain and line.count(",") < len(cells) else csv.line(own[row].as_py() for own in cells)
