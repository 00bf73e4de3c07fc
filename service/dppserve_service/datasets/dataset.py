"""A dataset as operations see it, whether it came inline or from the data folder."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime import BLOCK_BYTES, Floats, Indices, cached_property, frozen
from dppserve_service.datasets.content import ATTRIBUTE, TAG, TARGET, Content
from dppserve_service.datasets.ids import IdIndex, LabelIndex, find
from dppserve_service.datasets.rounded import RoundedCopy
from dppserve_service.datasets.texts import Texts


class Edges(NamedTuple):
    """A graph's edges as they were sent: int64 node numbers, and float64 weights >= 0 or None."""

    sources: Indices
    targets: Indices
    weights: Floats | None


class Dataset:
    """Immutable items. Methods that take `rows` cost O(len(rows)), and row -1 stands for an id the dataset lacks."""

    #: For a part, the size of its file.
    file_bytes = 0
    #: For a stored part with many vectors, a quicker form of them to search.
    rounded: RoundedCopy | None = None
    #: For an uploaded table and its versions, the role of each of the file's columns.
    reading: dict[str, Any] | None = None

    def __init__(
        self,
        content: Content,
        index: IdIndex | None = None,
        stored_id: str | None = None,
        parts: Sequence["Dataset"] = (),
    ) -> None:
        self.content = content
        #: For a stored dataset, what each of its files holds.
        self.parts = tuple(parts)
        self.kind = content.kind
        self.n_items = content.n_items
        self.encoding = content.encoding
        self.stored = stored_id is not None
        self._stored_id = stored_id
        self._label_indexes: dict[str, LabelIndex] = {}
        self.index = IdIndex.of(content.texts["ids"]) if index is None and "ids" in content.texts else index
        #: The length of a row of `values`; 0 for a graph.
        self.dimension: int = content.numbers["values"].shape[1] if "values" in content.numbers else 0

    @cached_property
    def id(self) -> str:
        """The content hash. Inline data is hashed on first use, in O(size)."""
        return self._stored_id or self.content.hash()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of `values`, without reading them."""
        return self._column("values").dtype

    @property
    def values(self) -> Floats:
        """All features (n, d) or the whole matrix (n, n); float32 if that is lossless. May cost O(n d) on first use."""
        return self._column("values")

    @property
    def edges(self) -> Edges:
        """The edges of a graph."""
        return Edges(self._column("sources"), self._column("targets"), self.content.numbers.get("weights"))

    @property
    def has_quality(self) -> bool:
        """Whether the items came with a `quality`."""
        return "quality" in self.content.numbers

    @cached_property
    def id_bytes(self) -> float:
        """The mean length of an id, in O(1): for a version, that of its most wordy part."""
        return max(
            len(part.index.ids.text) / max(part.n_items, 1) if part.index else len(str(part.n_items))
            for part in self.parts or [self]
        )

    def gather(self, rows: Indices) -> tuple[Floats, Indices]:
        """(array, positions) with `array[positions[i]]` the values of `rows[i]`; -1 stays -1."""
        return self._column("values"), rows

    def quality(self, rows: Indices | None = None) -> Floats | None:
        """The float64 quality of `rows` (by default all; 1 for row -1), or None if the dataset has none."""
        if not self.has_quality:
            return None
        if rows is None:
            return self.whole("quality")
        quality = np.ones(len(rows))
        known = rows >= 0
        quality[known] = self.numbers("quality", rows[known])
        return frozen(quality)

    def rows_of(self, ids: Sequence[str]) -> Indices:
        """The row of each id, or -1 where the dataset lacks it."""
        return find(self.index, self.n_items, ids)[0]

    def ids_of(self, rows: Indices | list[int]) -> list[str]:
        """The id of each row; none may be -1."""
        if self.index is None:
            return list(map(str, rows.tolist() if isinstance(rows, np.ndarray) else rows))
        return self.content.texts["ids"].take(np.asarray(rows, np.int64)).words()

    def labels(self, name: str, rows: Indices | None = None) -> tuple[Indices, Indices]:
        """(offsets, codes): `rows[i]` has the values `codes[offsets[i] : offsets[i + 1]]` of an attribute or a tag.

        Codes count from 0 without gaps and hold for this call only. No row has a code twice, and row -1 has none.
        """
        return self.texts(self.label_key(name), np.arange(self.n_items) if rows is None else rows).coded()[:2]

    def label_index(self, key: str) -> LabelIndex:
        """The index of a whole column of labels, which is built once. Ask it of each part, by `for_each_item`."""
        if key not in self._label_indexes:
            self._label_indexes[key] = LabelIndex.of(self.content.texts[key])
        return self._label_indexes[key]

    def for_each_item(self, compute: Callable[["Dataset"], NDArray[Any]]) -> NDArray[Any]:
        """One result an item, where `compute` gives those of a part. Versions share parts, and what those have kept."""
        return compute(self.parts[0] if self.parts else self)

    def label_key(self, name: str) -> str:
        """The column of strings that holds an attribute or a tag."""
        for key in (ATTRIBUTE + name, TAG + name):
            if key in self.content.texts:
                return key
        known = self.names(ATTRIBUTE) + self.names(TAG)
        raise InvalidInputError(f"The data has no attribute or tag {name!r}; it has {known or 'none'}.")

    def column(self, name: str) -> Floats:
        """A target column, float64 of shape (n,)."""
        if TARGET + name not in self.content.numbers:
            known = self.names(TARGET) or "none; store one with target_columns"
            raise InvalidInputError(f"The data has no target column {name!r}; it has {known}.")
        return self.whole(TARGET + name)

    def names(self, prefix: str) -> list[str]:
        """The names of the columns of one sort: ATTRIBUTE, TAG or TARGET."""
        keys = (*self.content.numbers, *self.content.texts)
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    def whole(self, key: str) -> NDArray[Any]:
        """Every row of a column of numbers."""
        return self.content.numbers[key]

    def numbers(self, key: str, rows: Indices) -> NDArray[Any]:
        """A copy of `rows` of a column of numbers; none may be -1."""
        return self.content.numbers[key].take(rows, axis=0)

    def texts(self, key: str, rows: Indices) -> Texts:
        """A copy of `rows` of a column of strings."""
        if key == "ids" and self.index is None:
            return Texts.of(list(map(str, rows.tolist())), key)
        return self.content.texts[key].take(rows)

    def take(self, rows: Indices) -> Content:
        """A copy of the items in `rows`, with their ids. For features only."""
        numbers = {key: self.numbers(key, rows) for key in self.content.numbers}
        texts = {key: self.texts(key, rows) for key in {"ids", *self.content.texts}}
        return Content(self.kind, len(rows), numbers, texts, self.encoding)

    def row_blocks(self, count: int) -> Iterator[Indices]:
        """0, 1, ..., count - 1 in blocks of a few megabytes of items; one empty block if count is 0."""
        step = max(1, BLOCK_BYTES // (self.dimension * 8 + 64))
        return (np.arange(start, min(start + step, count)) for start in range(0, max(count, 1), step))

    def _column(self, key: str) -> NDArray[Any]:
        if key not in self.content.numbers:
            needed = "features or a matrix" if key == "values" else "a graph"
            raise InvalidInputError(f"This call needs {needed}, but the data is of kind {self.kind}.")
        return self.content.numbers[key]
