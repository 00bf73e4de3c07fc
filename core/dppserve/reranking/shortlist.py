"""Re-ranking under a `filter` or a `query` is the same call on the candidates alone, with its controls renumbered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import AUTO, Filter, Kernel, Labels, Similarity
from dppserve.kernels.scores import ScoreType
from dppserve.kernels.search import shortlist
from dppserve.reranking.rules import Blend, Cap, Quota, Slot
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector
from dppserve.tables import as_features

Rule = TypeVar("Rule", Blend, Cap, Quota)


class Shortlist:
    """`items` are the candidates, and then those of the `named` items (pinned or shown) that are none.

    `similarity` is among `items`, and `scores` are the candidates'.
    """

    def __init__(
        self,
        features: ArrayLike | Similarity,
        scores: ArrayLike | None,
        score_type: ScoreType,
        kernel: Kernel | None,
        search: tuple[Sequence[Filter], ArrayLike | None, int],
        named: Sequence[ArrayLike | None],
    ) -> None:
        if isinstance(features, Similarity):
            if search[1] is not None or kernel is not None:
                raise InvalidInputError("query and kernel go with features, not with a Similarity.")
            whole, values = features, None
        else:
            values = as_features(features, checked_later=search[1] is not None)
        self._n_sent = whole.n_items if values is None else len(values)
        self.candidates, self.scores = shortlist(values, self._n_sent, scores, score_type, *search)
        listed = np.concatenate([self._checked(positions) for positions in named])
        self.items = np.append(self.candidates, np.setdiff1d(listed[listed >= 0], self.candidates))
        self.similarity = (
            whole.take(self.items)
            if values is None
            else Similarity.of_checked_features(values, kernel or AUTO, self.items)
        )
        self._position = np.full(self._n_sent + 1, -1)  # The last is for item -1.
        self._position[self.items] = np.arange(len(self.items))

    def _checked(self, sent: ArrayLike | None) -> Indices:
        positions = np.asarray(() if sent is None else sent)
        as_indices(positions[positions != -1] if positions.ndim == 1 else positions, "A list of items", self._n_sent)
        return positions.astype(np.int64)

    def positions(self, sent: ArrayLike | None) -> Indices:
        """Among `items`; -1 for any other."""
        return self._position[self._checked(sent)]

    def slots(self, slots: Sequence[Slot]) -> list[Slot]:
        """With their items renumbered."""
        return [Slot(int(self._position[item]), position) for item, position in slots]

    def numbers(self, values: ArrayLike | None, name: str, items: Indices) -> Floats | None:
        """Those of `items`, from one for each item that was sent."""
        return None if values is None else as_vector(values, name, self._n_sent)[items]

    def rules(self, rules: Sequence[Rule]) -> list[Rule]:
        """With the labels of `items` alone."""
        return [replace(rule, labels=Labels.of(rule.labels).of_length(self._n_sent).take(self.items)) for rule in rules]
