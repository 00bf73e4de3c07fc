"""From the values of an attribute or tag to the rows that have them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dppserve.runtime import Cost, Indices, announce, frozen
from dppserve_service.datasets.ids import IdIndex, find, pack
from dppserve_service.datasets.texts import Texts


@dataclass(frozen=True)
class LabelIndex:
    """The k-th word of the `vocabulary` is a value of the `rows[starts[k] : starts[k + 1]]`, among `n_rows`."""

    vocabulary: IdIndex
    starts: Indices
    rows: Indices
    n_rows: int

    @classmethod
    def of(cls, column: Texts) -> "LabelIndex":
        """In O(w log w) for w words."""
        announce("Indexing labels", Cost(2e-8 * len(column.text), 24 * len(column.text)))
        words, rows = _words_and_rows(column)
        codes = words.coded()[1]
        order, starts = np.argsort(codes), np.append(0, np.cumsum(np.bincount(codes)))
        return cls(IdIndex.of(words.take(order[starts[:-1]])), starts, rows[order], len(column.starts) - 1)

    def having(self, values: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each row has any of `values`, in time linear in those that do."""
        found, codes = np.zeros(self.n_rows, bool), find(self.vocabulary, 0, pack(values), len(values))[0]
        for code in set(codes.tolist()) - {-1}:
            found[self.rows[self.starts[code] : self.starts[code + 1]]] = True
        return found


def _words_and_rows(column: Texts) -> tuple[Texts, Indices]:
    """The column with one word a row, and the row that each word came from."""
    starts = frozen(np.append(0, np.flatnonzero(column.text == 0) + 1))
    return Texts(column.text, starts), np.searchsorted(column.starts, starts[:-1], side="right") - 1
