"""From a request to the law it asks about. Sampling and probabilities share this."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from blake3 import blake3

from dppserve.errors import InvalidInputError, RankError
from dppserve.kernels import Conditions
from dppserve.laws import SAMPLING_DIVERSITY, Items, Law
from dppserve.runtime import Memo, within
from dppserve.spectra import Sets
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.memos import CacheMemo
from dppserve_service.operations.query import Query, name_ids, resolve_query, score_notes
from dppserve_service.operations.similarity import items_of
from dppserve_service.schemas.query import QueryFields

ADVICE = "Fewer candidates, kernel.approximation nystrom or fourier, or method mcmc cost less."


@dataclass(slots=True)
class Question:
    """A request's law, on which nothing has been computed yet. `memo` knows where its decomposition came from."""

    request: QueryFields
    query: Query
    conditions: Conditions
    law: Law
    memo: CacheMemo

    @classmethod
    def of(
        cls, context: Context, dataset: Dataset, request: QueryFields, size: int | None, expected_size: float | None
    ) -> "Question":
        memo = CacheMemo(context.cache, dataset)
        whole = items_of(context, dataset, request.kernel, memo)
        if request.diversity == 0:
            raise InvalidInputError("diversity must be above 0 here; /v1/rerank takes 0, for plain score order.")
        query = resolve_query(dataset, request)
        query.notes += score_notes(query, request)
        try:
            conditions = Conditions.of(query.n_items, size, expected_size, query.include, query.exclude)
        except RankError as error:
            fetched = request.has_query and request.candidates is None and query.n_candidates == request.fetch
            advice = " Or raise fetch." if fetched else " Or loosen the filter." if request.filter else ""
            raise RankError(f"{error}{advice}") from None
        if query.rows is not None:
            memo = CacheMemo(context.cache, dataset, memory_only=True)
        return cls(request, query, conditions, _law(whole, request, query, conditions, memo), memo)

    def subsets(self, subsets: list[list[str]]) -> tuple[Sets, np.ndarray]:
        """Each subset's positions, and whether all its ids are among the items."""
        query, ids = self.query, list(chain.from_iterable(subsets))
        for number, subset in enumerate(subsets):
            if len(set(subset)) < len(subset):
                raise InvalidInputError(f"subsets[{number}] repeats an id; name each item once.")
        positions = query.positions_of(ids)
        sets = Sets(positions, np.arange(len(subsets)).repeat(list(map(len, subsets))), len(subsets))
        if outside := list(dict.fromkeys(ids[index] for index in np.flatnonzero(positions < 0))):
            unknown = [outside[index] for index in np.flatnonzero(query.dataset.rows_of(outside) < 0)]
            if unknown and self.request.on_missing != "skip":
                raise InvalidInputError(f"subsets holds {name_ids(unknown)}, which the dataset lacks; send its ids.")
            query.notes.append(f"subsets holds {name_ids(outside)}, which cannot be drawn: those have probability 0.")
        known = positions >= 0
        return Sets(positions[known], sets.owners[known], len(subsets)), sets.sums(~known) == 0

    def answer(self, method: str, *, exact: bool = True) -> dict[str, Any]:
        """The fields that every answer about this law carries."""
        law = self.law
        return {
            "method": method,
            "exact": exact and law.exact and (law.kernel is None or law.kernel.approximation is None),
            "kernel": law.kernel,
            "cache": "computed" if law.target.items.one_off else self.memo.tier,
            "notes": [*self.query.notes, *law.notes],
        }


def _law(whole: Items, request: QueryFields, query: Query, conditions: Conditions, memo: Memo) -> Law:
    factors = query.log_factors(SAMPLING_DIVERSITY if request.diversity is None else request.diversity)
    if query.rows is not None and factors is None:
        memo = within(memo, blake3(query.rows.tobytes()).hexdigest(16))
    auto = request.kernel is None or request.kernel.type == "auto"
    return Law(whole.of_query(query.rows, factors, memo), conditions, auto=auto)


def refuse_graph_fields(laplacian: str | None, component: str | None, dataset: Dataset) -> None:
    if laplacian is not None or component is not None:
        raise InvalidInputError(f"laplacian and component apply to a graph, but the data is of kind {dataset.kind}.")
