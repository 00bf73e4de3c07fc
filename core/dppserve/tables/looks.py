"""What a column looks like, judged by its first cells and its name. The same values look the same in any format."""

import re
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats
from dppserve.tables.cells import BOOLEAN_WORDS, GAP_WORDS, NUMBER, Column, is_list, is_number, is_text, labels_in

Sort = Literal["number", "boolean", "vector", "category", "tags", "prose", "text", "date", "empty", "other"]

#: A name such as title_embedding, once `spoken`.
VECTOR_NAME = r"(.* )?(emb|embed(dings?)?|vec(tors?)?)"

_PROSE_NAME = r"(.* )?(text|review|sentence|content|body|query|question|prompt)"
_TIME_NAME = r"(.* )?(time|timestamp|datetime|ts|at)( .*)?"
_PROSE_WORDS = 5
_FEW_VALUES = 10
# Numbers in any dress, such as $1,200 or 5%. They are refused by name, rather than taken for labels.
_DRESS = r"[-+−()%$€£¥₹\s]*"
_MEANT_AS_NUMBER = rf"(?i){_DRESS}([.,]?\d[\d.,'’\s]*(e[-+]?\d+)?{_DRESS}(?<!\+)|inf)$"
_DOTTED_CODE = r"(?!\d{1,3}(\.\d{3})+$)\d+(\.\d+){2,}$"
_DATE = (
    r"(?i)\d{1,4}([-/.]) ?\d\d?\1 ?\d{2,4}\b(?!\.\d)|\d\d?:\d\d|\d{4}-\d\d-\d\dT"
    r"|(\w+, )?(\d\d?[- ])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[- ]\d[-\d,: ]*$"
)
_PRINTED_VECTOR = (
    rf"""[\w.]*[\[{{(][\[(\s]*(np\.\w+\()?["']?{NUMBER}["')]?([,;\s]+(np\.|["']?[-+.\d])|\]$)"""
    rf"|(?=.*\.\d+[,;|\s].*\.\d|(\S+?[,;|\s]+){{8}})({NUMBER}[,;|\s]+){{2}}{NUMBER}[-+\d.eE,;|\s]*$"
)
_INTERVAL = r"\(.*\]$|\[.*\)$"


def head_rows(n_columns: int) -> int:
    """How many of a table's first rows its columns are judged by."""
    return min(1000, max(20, 500_000 // max(n_columns, 1)))


def spoken(name: str) -> str:
    """The words of a column's name in lower case: "user id" for userId, user_id and "User ID"."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


class Look:
    """Which `sort` of column this is. `values` are its numbers without its gaps; `mean_length` is that of a text."""

    def __init__(self, column: Column) -> None:
        self.column, self.name, self._spoken = column, column.name, spoken(column.name)
        self.values: Floats = np.empty(0)
        self.mean_length, self.is_mostly_blank = 0.0, False
        self.sort = self._sort()

    def is_named(self, pattern: str) -> bool:
        """Whether the whole name, once `spoken`, matches."""
        return bool(re.fullmatch(pattern, self._spoken))

    @property
    def whole(self) -> bool:
        return bool(len(self.values) and (self.values == np.floor(self.values)).all())

    @property
    def fractional(self) -> bool:
        return bool(len(self.values)) and not self.whole

    @property
    def few_valued(self) -> bool:
        """Whether the numbers are more like labels, such as stars, than measurements."""
        return self.whole and len(set(self.values.tolist())) <= min(_FEW_VALUES, len(self.values) / 2)

    @property
    def distinct(self) -> bool:
        """Whether no cell is blank, and none is repeated."""
        cells = self.column.cells
        if self.sort in ("vector", "tags", "empty", "other") or 0 < len(self.values) < len(cells):
            return False
        cells = pc.utf8_trim_whitespace(cells) if is_text(cells.type) else cells
        return not Column(self.name, cells, self.column.batch).has_blank() and len(cells.unique()) == len(cells)

    @property
    def counts_rows(self) -> bool:
        return self.whole and bool((np.diff(self.values) == 1).all()) and self.distinct

    def _sort(self) -> Sort:
        cells = self.column.cells
        if cells.null_count == len(cells):
            return "empty"
        if pa.types.is_boolean(cells.type):
            return "boolean"
        if pa.types.is_temporal(cells.type):
            return "date"
        if is_number(cells.type):
            return self._of_numbers(self.column.numbers())
        if not is_text(cells.type):
            return self._of_lists() if is_list(cells.type) else "other"
        with suppress(pa.ArrowInvalid):
            return self._of_numbers(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
        return self._of_text([(text or "").strip() for text in cells.to_pylist()])

    def _of_numbers(self, numbers: Floats) -> Sort:
        values = self.values = numbers[~np.isnan(numbers)]
        if not len(values):
            return "empty"
        if values.min() <= 1e4 or not self.whole:
            return "number"
        since_1970 = values.min() > 1e8 and np.isfinite(values).all()  # Perhaps seconds or milliseconds.
        is_time = since_1970 and (self.is_named(_TIME_NAME) or not (values % 86_400_000).any())
        return "date" if is_time or self.is_named("(.* )?date( .*)?") else "number"  # Excel's days, or 20240131.

    def _of_lists(self) -> Sort:
        cells = self.column.cells
        try:
            lists = self.column.number_lists()
        except InvalidInputError:
            if not is_list(cells.type):
                return "vector"  # A faulty printed vector is still one, so that reading it names the fault.
            return "tags" if _are_tags(cells.flatten().to_pylist(), len(cells)) else "other"
        if not is_number(lists.type.value_type):
            return "other"
        self.values = lists.flatten()[:10_000].to_numpy(zero_copy_only=False).astype(np.float64)
        ragged = pc.count_distinct(pc.list_value_length(lists)).as_py() > 1
        tokens = ragged and self.whole and not self.is_named(VECTOR_NAME)
        return "other" if tokens or not len(self.values) else "vector"

    def _of_text(self, texts: list[str]) -> Sort:
        if not (filled := [text for text in texts if text not in GAP_WORDS]):
            return "empty"
        starts, n_values = [text[:100] for text in filled], len(set(filled))

        def mostly(form: str) -> bool:
            return 2 * sum(bool(re.match(form, start)) for start in starts[:100]) > len(starts[:100])

        if mostly(_PRINTED_VECTOR) and not mostly(_INTERVAL):
            return self._of_lists()
        if {start.lower() for start in starts} <= set(BOOLEAN_WORDS):
            return "boolean"
        if mostly(_DATE):
            return "date"
        n_divided = sum(bool(re.search(r"\S\|\S", start)) for start in starts)
        if 100 * n_divided > len(starts) and _are_tags("|".join(filled).split("|"), len(filled)):
            return "tags"
        strays = [start for start in starts if not re.match(_MEANT_AS_NUMBER, start) or re.match(_DOTTED_CODE, start)]
        # These are no numbers with a stray word: labels such as 1, 2 and 3+, and codes of which many are all digits.
        labels = n_values <= min(_FEW_VALUES, len(filled) / 4) and len(strays) > len(set(strays))
        codes = len(set(strays)) > 3 and 20 * len(strays) > len(filled)
        if 2 * len(strays) <= len(filled) and not labels and not codes:
            with suppress(InvalidInputError):
                return self._of_numbers(self.column.numbers())
            return "number"
        self.mean_length, self.is_mostly_blank = sum(map(len, filled)) / len(filled), 2 * len(filled) < len(texts)
        # Chinese and Japanese have no spaces, and about two characters a word.
        n_words = np.mean([len(start.split()) + len(re.findall("[\u3040-\u9fff]", start)) / 2 for start in starts])
        if (self.is_named(_PROSE_NAME) or n_words >= _PROSE_WORDS) and n_values > min(_FEW_VALUES, len(filled) / 2):
            return "prose"
        n_labels = len({tuple(labels_in(text)) for text in set(filled)})
        return "category" if n_labels <= len(filled) / 2 or n_labels < min(_FEW_VALUES, len(filled)) else "text"


def _are_tags(labels: list[str], n_rows: int) -> bool:
    """Whether items share these labels. Very many a row are more like the words of a text."""
    shared = len(set(labels)) < max(len(labels) / 2, min(_FEW_VALUES, len(labels)))
    return shared and len(labels) <= _FEW_VALUES * n_rows
