"""Formats with one record a line: JSON Lines, word vectors, and edge lists divided by white space."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime import Indices
from dppserve.tables import Batch, column_of, flat_record, record_names
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.edges import ends_of
from dppserve_service.ingest.table import Table
from dppserve_service.ingest.upload import ENCODING_ADVICE, Upload, require_columns

_LONGEST_LINE = 64 * MIB
_RECORDS_SEEN = 1000
_CELLS_AT_ONCE = 1 << 18


class _Lines(NamedTuple):
    """Lines that are not blank, without the spaces around them, and their numbers from 1."""

    text: pa.Array
    numbers: Indices

    def name(self, row: int) -> str:
        return f"line {self.numbers[row]}"

    def without(self, unwanted: pa.Array) -> "_Lines":
        kept = ~np.asarray(unwanted)
        return _Lines(self.text.filter(kept), self.numbers[kept])

    def require_fields(self, fields: pa.Array, count: int) -> None:
        lengths = pc.list_value_length(fields).to_numpy()
        if len(wrong := np.flatnonzero(lengths != count)):
            shown = self.text[wrong[0]].as_py()[:60]
            raise InvalidInputError(
                f"The file's {self.name(wrong[0])}, {shown!r}, has {lengths[wrong[0]]} fields, but others have {count}."
            )


def _lines(path: Path, comments: str = "", n_skipped: int = 0) -> Iterator[_Lines]:
    """The file's lines after the first `n_skipped`, about a megabyte at a time."""
    n_read = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            while chunk := file.read(MIB):
                if len(rest := file.readline(_LONGEST_LINE)) == _LONGEST_LINE:
                    raise InvalidInputError(
                        f"A line is longer than {_LONGEST_LINE:,} characters; write one item a line."
                    )
                text = pc.split_pattern(pa.array([(chunk + rest).removesuffix("\n")]), "\n").flatten()
                lines = _Lines(pc.ascii_trim_whitespace(text), n_read + 1 + np.arange(len(text)))
                n_read += len(text)
                unwanted = pc.is_in(pc.utf8_slice_codeunits(lines.text, 0, 1), pa.array(["", *comments]))
                if len((lines := lines.without(np.asarray(unwanted) | (lines.numbers <= n_skipped))).text):
                    yield lines
    except UnicodeError:
        raise InvalidInputError(f"The file is not UTF-8 text. {ENCODING_ADVICE}") from None


def _first_lines(lines: Iterator[_Lines], count: int) -> list[tuple[str, int]]:
    """The text and number of up to `count` lines, and of at least one."""
    some = next(lines, None)
    if some is None:
        raise InvalidInputError("The file has no rows of data.")
    return list(zip(some.text[:count].to_pylist(), some.numbers.tolist(), strict=False))


class JsonLinesTable(Table):
    """One JSON object a line. The first lines name the columns."""

    def __init__(self, upload: Upload) -> None:
        self._upload, self._path = upload, upload.as_text()
        first = islice(chain.from_iterable(map(_records, _lines(self._path))), _RECORDS_SEEN)
        self.names = record_names([dict.fromkeys(record) for record in first])
        require_columns(len(self.names))

    def batches(self, wanted: Collection[int]) -> Iterator[Batch]:
        step = max(1, _CELLS_AT_ONCE // max(len(wanted), 1))
        for lines in _lines(self._path) if self.names else ():
            for start in range(0, len(lines.text), step):
                some = _Lines(lines.text[start : start + step], lines.numbers[start : start + step])
                records = list(_records(some))
                if set().union(*records).difference(self.names):
                    self._upload.findings.note(f"Fields that first appear after line {_RECORDS_SEEN:,} were not read.")
                names = {column: self.names[column] for column in wanted}
                cells = {column: column_of([row.get(name) for row in records]) for column, name in names.items()}
                yield Batch(self.names, cells, some.name)


def _records(lines: _Lines) -> Iterator[Mapping[str, Any]]:
    for row, line in enumerate(lines.text.to_pylist()):
        try:
            try:
                record = orjson.loads(line)
            except orjson.JSONDecodeError:
                record = json.loads(line)  # Python writes NaN for a gap, which only its own parser takes.
        except (ValueError, RecursionError) as error:
            record = error
        if not isinstance(record, dict):
            cause = f": {record.msg} at character {record.colno}" if isinstance(record, json.JSONDecodeError) else ""
            raise InvalidInputError(
                f"The file's {lines.name(row)} is not one JSON object{cause}. A .json file is read only as JSON Lines "
                "(jsonl), with one item a line, as pandas writes with orient='records', lines=True."
            )
        yield flat_record(record)


class WordVectorTable(Table):
    """A word and its numbers on each line. word2vec and fastText put the counts of both above them; GloVe does not."""

    def __init__(self, upload: Upload) -> None:
        self._path, self.names = upload.as_text(), ["id", "vector"]
        (first, number), *following = _first_lines(_lines(self._path), 2)
        counts = re.fullmatch(r"(\d{1,18})\s+(\d{1,9})", first)
        if counts and not (following and int(counts[2]) != 1 and len(following[0][0].split()) == 2):
            self._n_skipped, self._n_promised, self._width = number, int(counts[1]), int(counts[2])
        else:
            self._n_skipped, self._n_promised, self._width = 0, 0, len(re.split("[ \t]+", first)) - 1
        self._note = upload.findings.note

    def batches(self, wanted: Collection[int]) -> Iterator[Batch]:
        n_rows = 0
        for lines in _lines(self._path, n_skipped=self._n_skipped):
            # From the right, since a few of GloVe's words hold spaces. One that ends in a number is a row too long.
            fields = pc.ascii_split_whitespace(lines.text, max_splits=self._width, reverse=True)
            words = pc.list_element(fields, 0)
            if pc.any(pc.match_substring_regex(words, r"\s[-+]?\d*\.\d+([eE][-+]?\d+)?$")).as_py():
                fields = pc.ascii_split_whitespace(lines.text)
            lines.require_fields(fields, self._width + 1)
            n_rows += len(words)
            yield Batch(self.names, {0: words, 1: pc.list_slice(fields, 1)}, lines.name)
        if self._n_promised not in (0, n_rows):
            self._note(f"The first line promises {self._n_promised:,} vectors, but {n_rows:,} follow.")


class EdgeListTable(Table):
    """Two nodes a line and perhaps more, with comments after # or %: as SNAP, KONECT and networkx write."""

    def __init__(self, upload: Upload) -> None:
        self._path, self._n_skipped = upload.as_text(), upload.options.skip_rows
        read = partial(_lines, self._path, n_skipped=self._n_skipped)
        first, number = _first_lines(read("#%"), 1)[0]
        comments = [line for line, own in _first_lines(read(), 100) if own < number]
        self.bipartite = any(re.match(r"%\s*bip\b", line) for line in comments)
        # Names with spaces in them are divided by tabs.
        self._mark = (
            "\t"
            if "\t" in first and re.search(r"[^\W\d] \w", first)
            else None
            if re.match(r"[^\s,]+\s", first)
            else ","
        )
        self._has_attributes = first.endswith("}")
        fields = self._fields(pa.array([first]))[0].as_py()
        above = comments[-1].lstrip("#% ").split() if comments else []
        self.names = ["source", "target", "third", "fourth", *map(str, range(4, len(fields)))][: len(fields)]
        if upload.options.header or (upload.options.header is None and ends_of(fields)):
            self.names, self._n_skipped = fields, number
        elif len(above) == len(fields) and ends_of(above):
            self.names = above
        elif self._has_attributes or (len(fields) == 4 and comments[:1] and comments[0][0] == "%"):
            self.names[2:] = ["weight", "timestamp"][: len(fields) - 2]

    def batches(self, wanted: Collection[int]) -> Iterator[Batch]:
        for lines in _lines(self._path, "#%", self._n_skipped):
            lines.require_fields(fields := self._fields(lines.text), len(self.names))
            cells = {column: pc.ascii_trim_whitespace(pc.list_element(fields, column)) for column in wanted}
            yield Batch(self.names, cells, lines.name)

    def _fields(self, text: pa.Array) -> pa.Array:
        if self._has_attributes:  # networkx's {'weight': 2}, where an edge without a weight has weight 1.
            mark = self._mark or " "
            weight = r"""\s*\{.*['"]weight['"]: (?:np\.\w+\()?([^,})]+).*\}$"""
            text = pc.replace_substring_regex(text, ",?" + weight, mark + r"\1")
            text = pc.replace_substring_regex(text, r",?\s*\{.*\}$", mark + "1")
        elif pc.any(pc.match_substring(text, " #")).as_py():
            text = pc.replace_substring_regex(text, r"\s+#\s.*", "")
        return pc.split_pattern(text, self._mark) if self._mark else pc.ascii_split_whitespace(text)
