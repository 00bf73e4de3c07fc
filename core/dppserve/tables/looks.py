"""What a column looks like, judged by its first cells and its name. The same values look the same in any format."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats
from dppserve.tables import cells
from dppserve.tables.cells import NUMBER, Batch

Sort = Literal["number", "boolean", "vector", "category", "tags", "prose", "text", "date", "empty", "other"]

_PROSE_WORDS = 5
_PROSE_NAMES = frozenset(["text", "review", "sentence", "content", "body", "query", "question", "prompt"])
_FEW_VALUES = 10
# Numbers in any dress, such as $1,200 or 5%. They are refused by name, rather than taken for labels.
_DRESS = r"[-+−()%$€£¥₹\s]*"
_MEANT_AS_NUMBER = re.compile(rf"{_DRESS}([.,]?\d[\d.,'’\s]*(e[-+]?\d+)?{_DRESS}(?<!\+)|inf)$", re.IGNORECASE)
_DOTTED_CODE = re.compile(r"(?!\d{1,3}(\.\d{3})+$)\d+(\.\d+){2,}$")
_DATE = re.compile(
    r"\d{1,4}([-/.]) ?\d\d?\1 ?\d{2,4}\b(?!\.\d)|\d\d?:\d\d|\d{4}-\d\d-\d\dT"
    r"|(\w+, )?(\d\d?[- ])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[- ]\d[-\d,: ]*$",
    re.IGNORECASE,
)
_PRINTED_VECTOR = re.compile(
    rf"""[\w.]*[\[{{(][\[(\s]*(np\.\w+\()?["']?{NUMBER}["')]?([,;\s]+(np\.|["']?[-+.\d])|\]$)"""
    rf"|(?=.*\.\d+[,;|\s].*\.\d|(\S+?[,;|\s]+){{8}})({NUMBER}[,;|\s]+){{2}}{NUMBER}[-+\d.eE,;|\s]*$"
)
_INTERVAL = re.compile(r"\(.*\]$|\[.*\)$")


@dataclass(frozen=True)
class Look:
    """`values` are the column's numbers without its gaps. `distinct`: no cell is blank, and none is repeated."""

    sort: Sort
    distinct: bool = False
    values: Floats = field(default_factory=lambda: np.empty(0))
    mean_length: float = 0.0

    @property
    def whole(self) -> bool:
        return bool(len(self.values) and (self.values == np.floor(self.values)).all())

    @property
    def fractional(self) -> bool:
        return bool(len(self.values)) and not self.whole

    @property
    def few_valued(self) -> bool:
        """Whether the numbers are more like labels, such as stars, than measurements."""
        return self.whole and len(np.unique(self.values)) <= min(_FEW_VALUES, len(self.values) / 2)

    @property
    def counts_rows(self) -> bool:
        return self.distinct and self.whole and bool((np.diff(self.values) == 1).all())


def head_rows(n_columns: int) -> int:
    """How many of a table's first rows its columns are judged by."""
    return min(1000, max(20, 500_000 // max(n_columns, 1)))


def look_of(head: Batch, column: int) -> Look:
    """How `column` looks in the first rows of a table."""
    own = head.columns[column]
    if own.null_count == len(own):
        return Look("empty")
    if pa.types.is_boolean(own.type):
        return Look("boolean")
    if pa.types.is_temporal(own.type):
        return Look("date")
    if cells.is_number(own.type):
        return _of_numbers(head.names[column], cells.numbers(head, column), own)
    if cells.is_list(own.type):
        return _of_lists(head, column)
    if not cells.is_text(own.type):
        return Look("other")
    with suppress(pa.ArrowInvalid):
        return _of_numbers(head.names[column], own.cast(pa.float64()).to_numpy(zero_copy_only=False), own)
    return _of_text(head, column)


def words_of(name: str) -> list[str]:
    """The words of a column's name in lower case: userId, user_id and "User ID" have the same."""
    return re.findall(r"[^\W\d_]+|\d+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def names_vector(name: str) -> bool:
    """Whether a name ends as title_embedding does."""
    return bool(re.fullmatch(r"emb|embed(dings?)?|vec(tors?)?", "".join(words_of(name)[-1:])))


def _of_numbers(name: str, values: Floats, own: pa.Array) -> Look:
    filled = values[~np.isnan(values)]
    if not len(filled):
        return Look("empty")
    # Cells such as 7 and 007 differ as text, but counting the numbers is quicker.
    distinct = len(filled) == len(own) and (len(np.unique(filled)) == len(own) or len(own.unique()) == len(own))
    look = Look("number", distinct, filled)
    if look.whole and "date" in words_of(name) and filled.min() > 1e4:  # Excel's days, or such as 20240131.
        return Look("date")
    if look.whole and filled.min() > 1e8 and np.isfinite(filled).all():  # Perhaps seconds or milliseconds since 1970.
        named = {"time", "timestamp", "datetime", "ts", "at"}.intersection(words_of(name))
        if named or not (filled % 86_400_000).any():
            return Look("date")
    return look


def _of_lists(head: Batch, column: int) -> Look:
    try:
        lists = cells.number_lists(head, column)
    except InvalidInputError:
        # A faulty printed vector is still a vector, so that reading it names the fault.
        own = head.columns[column]
        if not cells.is_list(own.type):
            return Look("vector")
        return Look("tags" if _are_tags(own.flatten().to_pylist(), len(own)) else "other")
    if not cells.is_number(lists.type.value_type):
        return Look("other")
    look = Look("vector", values=lists.flatten()[:10_000].to_numpy(zero_copy_only=False).astype(np.float64))
    ragged = pc.count_distinct(pc.list_value_length(lists)).as_py() > 1
    tokens = ragged and look.whole and not names_vector(head.names[column])
    return Look("other") if tokens or not len(look.values) else look


def _are_tags(labels: list[str], n_rows: int) -> bool:
    """Whether items share these labels. Very many a row are more like the words of a text."""
    return len(labels) <= _FEW_VALUES * n_rows and len(set(labels)) < max(
        len(labels) / 2, min(_FEW_VALUES, len(labels))
    )


def _of_text(head: Batch, column: int) -> Look:
    texts = [(text or "").strip() for text in head.columns[column].to_pylist()]
    filled = [text for text in texts if text not in cells.GAP_WORDS]
    if not filled:
        return Look("empty")
    starts, n_values = [text[:100] for text in filled], len(set(filled))
    distinct = all(texts) and len(set(texts)) == len(texts)

    def mostly(form: re.Pattern[str]) -> bool:
        return 2 * sum(bool(form.match(start)) for start in starts[:100]) > len(starts[:100])

    if mostly(_PRINTED_VECTOR) and not mostly(_INTERVAL):
        return _of_lists(head, column)
    if {start.lower() for start in starts} <= {*cells.TRUE_WORDS, *cells.FALSE_WORDS}:
        return Look("boolean", distinct)
    if mostly(_DATE):
        return Look("date", distinct)
    n_divided = sum(bool(re.search(r"\S\|\S", start)) for start in starts)
    if 100 * n_divided > len(starts) and _are_tags("|".join(filled).split("|"), len(filled)):
        return Look("tags", distinct)
    strays = [start for start in starts if not _MEANT_AS_NUMBER.match(start) or _DOTTED_CODE.match(start)]
    # Not so: labels such as 1, 2 and 3+, or codes of which many happen to be all digits.
    labels = n_values <= min(_FEW_VALUES, len(filled) / 4) and len(strays) > len(set(strays))
    codes = len(set(strays)) > 3 and 20 * len(strays) > len(filled)
    if 2 * len(strays) <= len(filled) and not labels and not codes:
        with suppress(InvalidInputError):
            return _of_numbers(head.names[column], cells.numbers(head, column), head.columns[column])
        return Look("number", distinct)
    length = sum(map(len, filled)) / len(filled)
    # Chinese and Japanese have no spaces, and about two characters a word.
    n_words = sum(len(start.split()) + len(re.findall("[\u3040-\u9fff]", start)) / 2 for start in starts) / len(starts)
    named = _PROSE_NAMES.intersection(words_of(head.names[column])[-1:])
    if (named or n_words >= _PROSE_WORDS) and n_values > min(_FEW_VALUES, len(filled) / 2):
        return Look("prose", distinct, mean_length=length)
    repeats = n_values <= len(filled) / 2 or n_values < min(_FEW_VALUES, len(filled))
    return Look("category" if repeats else "text", distinct, mean_length=length)
