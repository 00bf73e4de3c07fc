"""Formats with one record a line: texts, JSON Lines, word vectors, and edge lists divided by white space."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.tables import Batch, column_of, flat_record, record_names
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.edges import ends_of
from dppserve_service.ingest.table import Positions, Table
from dppserve_service.ingest.upload import ENCODING_ADVICE, NO_ROWS, Upload, require_columns

_LONGEST_LINE = 64 * MIB
_RECORDS_SEEN = 1000
_CELLS_AT_ONCE = 1 << 18
_JSON_ADVICE = (
    "A .json file is read only as JSON Lines (jsonl), with one item a line, as pandas writes with orient='records', "
    "lines=True."
)


def _lines(upload: Upload, comments: str = "", n_skipped: int = 0) -> Iterator[Batch]:
    """As column 0, the lines after the first `n_skipped` that are not blank, trimmed, about a megabyte at a time."""
    first = 1
    try:
        with upload.text_path.open(encoding="utf-8-sig") as file:
            while chunk := file.read(MIB):
                if len(rest := file.readline(_LONGEST_LINE)) == _LONGEST_LINE:
                    raise InvalidInputError(f"A line has over {_LONGEST_LINE:,} characters; write one item a line.")
                text = pc.split_pattern(pa.array([(chunk + rest).removesuffix("\n")]), "\n").flatten()
                text, numbers = pc.ascii_trim_whitespace(text), np.arange(first, first := first + len(text))
                unwanted = pc.is_in(pc.utf8_slice_codeunits(text, 0, 1), pa.array(["", *comments]))
                if (kept := ~np.asarray(unwanted) & (numbers > n_skipped)).any():
                    yield Batch(["line"], {0: text}, numbers, "line {}").only(kept)
    except UnicodeError:
        raise InvalidInputError(f"The file is not UTF-8 text. {ENCODING_ADVICE}") from None


def _first_lines(lines: Iterator[Batch], count: int) -> list[tuple[str, int]]:
    """The text and number of up to `count` lines, and of at least one."""
    if (some := next(lines, None)) is None:
        raise InvalidInputError(NO_ROWS)
    return list(zip(some.columns[0][:count].to_pylist(), some.rows[:count].tolist(), strict=True))


def _require_fields(lines: Batch, fields: pa.Array, count: int) -> None:
    for row in np.flatnonzero(pc.list_value_length(fields).to_numpy() != count):
        line = f"line {lines.rows[row]}, {lines.columns[0][row].as_py()[:60]!r}"
        raise InvalidInputError(f"The file's {line}, has {len(fields[row])} fields, but others have {count}.")


class TextLinesTable(Table):
    """One text a line, with no header."""

    def __init__(self, upload: Upload) -> None:
        super().__init__(upload)
        self.names = ["text"]

    def batches(self, wanted: Positions) -> Iterator[Batch]:
        return (replace(lines, names=self.names) for lines in _lines(self.upload, "", self.upload.options.skip_rows))


class JsonLinesTable(Table):
    """One JSON object a line. The first lines name the columns."""

    def __init__(self, upload: Upload) -> None:
        super().__init__(upload)
        records = islice(chain.from_iterable(map(_records, _lines(upload))), _RECORDS_SEEN)
        first = list(islice(records, 2))
        if len(first) == 1 and _holds_a_table(first[0]):
            raise InvalidInputError(f"The file is one JSON object that holds a whole table. {_JSON_ADVICE}")
        self.names = record_names([dict.fromkeys(flat_record(record)) for record in chain(first, records)])
        require_columns(len(self.names))

    def batches(self, wanted: Positions) -> Iterator[Batch]:
        step = max(1, _CELLS_AT_ONCE // max(len(wanted), 1))
        for lines in _lines(self.upload) if self.names else ():
            for start in range(0, len(lines), step):
                records = list(map(flat_record, _records(some := lines.only(slice(start, start + step)))))
                if set().union(*records).difference(self.names):
                    self.upload.note(f"Fields that first appear after line {_RECORDS_SEEN:,} were not read.")
                cells = {column: column_of([row.get(self.names[column]) for row in records]) for column in wanted}
                yield replace(some, names=self.names, columns=cells)


def _records(lines: Batch) -> Iterator[Mapping[str, Any]]:
    for number, line in zip(lines.rows, lines.columns[0].to_pylist(), strict=True):
        try:
            try:
                record = orjson.loads(line)
            except orjson.JSONDecodeError:
                record = json.loads(line)  # Python writes NaN for a gap, which only its own parser takes.
        except (ValueError, RecursionError) as error:
            record = error
        if not isinstance(record, dict):
            cause = f": {record.msg} at character {record.colno}" if isinstance(record, json.JSONDecodeError) else ""
            raise InvalidInputError(f"The file's line {number} is not one JSON object{cause}. {_JSON_ADVICE}")
        yield record


def _holds_a_table(record: Mapping[str, Any]) -> bool:
    """As pandas writes one by columns or by index, and as an API lists its rows in one field."""
    by_keys = {type(value) for value in record.values()} == {dict}
    return by_keys or any(isinstance(own, list) and own and isinstance(own[0], dict | list) for own in record.values())


class WordVectorTable(Table):
    """A word and its numbers on each line. word2vec and fastText put the counts of both above them; GloVe does not."""

    def __init__(self, upload: Upload) -> None:
        super().__init__(upload)
        self.names = ["id", "vector"]
        (first, number), *following = _first_lines(_lines(upload), 2)
        counts = re.fullmatch(r"(\d{1,18})\s+(\d{1,9})", first)
        if counts and not (following and int(counts[2]) != 1 and len(following[0][0].split()) == 2):
            self._n_skipped, self._n_promised, self._width = number, int(counts[1]), int(counts[2])
        else:
            self._n_skipped, self._n_promised, self._width = 0, 0, len(re.split("[ \t]+", first)) - 1

    def batches(self, wanted: Positions) -> Iterator[Batch]:
        n_rows = 0
        for lines in _lines(self.upload, n_skipped=self._n_skipped):
            # From the right, since a few of GloVe's words hold spaces. One that ends in a number is a row too long.
            fields = pc.ascii_split_whitespace(lines.columns[0], max_splits=self._width, reverse=True)
            words = pc.list_element(fields, 0)
            if pc.any(pc.match_substring_regex(words, r"\s[-+]?\d*\.\d+([eE][-+]?\d+)?$")).as_py():
                fields = pc.ascii_split_whitespace(lines.columns[0])
            _require_fields(lines, fields, self._width + 1)
            n_rows += len(words)
            yield replace(lines, names=self.names, columns={0: words, 1: pc.list_slice(fields, 1)})
        if self._n_promised not in (0, n_rows):
            self.upload.note(f"The first line promises {self._n_promised:,} vectors, but {n_rows:,} follow.")


class EdgeListTable(Table):
    """Two nodes a line and perhaps more, with comments after # or %: as SNAP, KONECT and networkx write."""

    def __init__(self, upload: Upload) -> None:
        super().__init__(upload)
        self._n_skipped = upload.options.skip_rows
        [(first, number)] = _first_lines(_lines(upload, "#%", self._n_skipped), 1)
        comments = [line for line, own in _first_lines(_lines(upload, "", self._n_skipped), 100) if own < number]
        self.bipartite = any(re.match(r"%\s*bip\b", line) for line in comments)
        self._mark = None if re.match(r"[^\s,]+\s", first) else ","
        if "\t" in first and re.search(r"[^\W\d] \w", first):  # Names with spaces in them.
            self._mark = "\t"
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

    def batches(self, wanted: Positions) -> Iterator[Batch]:
        for lines in _lines(self.upload, "#%", self._n_skipped):
            _require_fields(lines, fields := self._fields(lines.columns[0]), len(self.names))
            cells = {column: pc.ascii_trim_whitespace(pc.list_element(fields, column)) for column in wanted}
            yield replace(lines, names=self.names, columns=cells)

    def _fields(self, text: pa.Array) -> pa.Array:
        if self._has_attributes:  # networkx's {'weight': 2}, where an edge without a weight has weight 1.
            mark = self._mark or " "
            weight = r"""\s*\{.*['"]weight['"]: (?:np\.\w+\()?([^,})]+).*\}$"""
            text = pc.replace_substring_regex(text, ",?" + weight, mark + r"\1")
            text = pc.replace_substring_regex(text, r",?\s*\{.*\}$", mark + "1")
        elif pc.any(pc.match_substring(text, " #")).as_py():
            text = pc.replace_substring_regex(text, r"\s+#\s.*", "")
        return pc.split_pattern(text, self._mark) if self._mark else pc.ascii_split_whitespace(text)
