"""From a request to the law it asks about. Sampling and probabilities share this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from blake3 import blake3

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.missing import typical_log_novelty
from dppserve.laws.dpp import SAMPLING_DIVERSITY
from dppserve.laws.items import GroundSet
from dppserve.laws.law import Law, check_sizes
from dppserve.laws.routes import intermediate_route
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.cost import Cost
from dppserve.runtime.memo import Memo, forgetful, within
from dppserve.samplers import sequential
from dppserve.spectra.decomposition import ALWAYS_DENSE, decomposition_cost
from dppserve.spectra.long import long_cost
from dppserve.spectra.subsets import Subsets
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.memos import CacheMemo, NotInMemoryError, PeekingMemo
from dppserve_service.operations.query import Query, name_ids, resolve_query, score_notes
from dppserve_service.operations.similarity import (
    asked_kernel,
    resolved_kernel,
    similarity_cost,
    similarity_under,
    spectrum_of_marginal,
)
from dppserve_service.schemas.query import QueryFields

ADVICE = "Fewer candidates, kernel.approximation nystrom or fourier, or method mcmc cost less."

# A large kernel with no explicit features is priced at this rank; the core refuses it if it turns out to cost too much.
_GUESSED_RANK = 200
_QUICKLY_HASHED = 100_000


@dataclass(slots=True)
class Question:
    """A request's items and sizes, resolved but not yet computed on."""

    context: Context
    request: QueryFields
    query: Query
    kernel: Kernel | None
    size: int | None
    expected_size: float | None

    @classmethod
    def of(
        cls, context: Context, dataset: Dataset, request: QueryFields, size: int | None, expected_size: float | None
    ) -> "Question":
        kernel = asked_kernel(dataset, request.kernel)
        if request.diversity == 0:
            raise InvalidInputError("diversity must be above 0 here; /v1/rerank takes 0, for plain score order.")
        query = resolve_query(dataset, request)
        query.notes += score_notes(query, request)
        check_sizes(query.n_items - len(query.exclude), len(query.include), size, expected_size)
        return cls(context, request, query, kernel, size, expected_size)

    def law(self) -> tuple[Law, CacheMemo]:
        """The law, and the memo that knows where its decomposition came from."""
        cache, dataset = self.context.cache, self.query.dataset
        of_dataset = CacheMemo(cache, dataset)
        of_items = of_dataset if self.query.rows is None else CacheMemo(cache, dataset, memory_only=True)
        law = self._law(of_dataset, of_items, resolved_kernel(of_dataset, dataset, self.kernel))
        return self._with_missing_weighed(
            law
        ) if self.query.keeps_missing and dataset.kind != "marginal_kernel" else law, of_items

    def _with_missing_weighed(self, law: Law) -> Law:
        """`law`, with each id that the dataset lacks as likely as a known item with its score."""
        items, include, exclude = law.sent_items, self.query.include, self.query.exclude
        similarity = items.similarity(law.kernel, None)
        known_quality = items.log_quality(None)
        log_quality = np.zeros(items.n_items) if known_quality is None else known_quality.copy()
        log_quality[exclude] = -np.inf
        log_quality[similarity.form.rows < 0] += (
            typical_log_novelty(similarity, log_quality, include, law.target_size) / 2
        )
        weighed = replace(
            items,
            kernel=law.kernel,
            default_bandwidth=False,
            log_quality=lambda positions: log_quality if positions is None else log_quality[positions],
            memo=forgetful,
            one_off=True,
        )
        result = Law(weighed, size=self.size, expected_size=self.expected_size, include=include, exclude=exclude)
        result.note(*law.notes)
        return result

    def _law(self, of_dataset: Memo, of_items: Memo, kernel: Kernel | None) -> Law:
        query, dataset = self.query, self.query.dataset
        diversity = SAMPLING_DIVERSITY if self.request.diversity is None else self.request.diversity
        scored = query.scores is not None
        if scored:
            of_items = forgetful
        elif query.rows is not None:
            of_items = within(of_items, blake3(query.rows.tobytes()).hexdigest(16))

        def rows_at(positions: Indices | None) -> Indices | None:
            return query.rows if positions is None else positions if query.rows is None else query.rows[positions]

        def similarity(kernel: Kernel | None, positions: Indices | None) -> Similarity:
            return similarity_under(of_dataset, dataset, kernel, rows_at(positions))

        known: list[Floats | None] = []

        def log_quality(positions: Indices | None) -> Floats | None:
            if positions is not None and not scored:
                quality = dataset.quality(rows_at(positions))
                with np.errstate(divide="ignore"):
                    return None if quality is None else np.log(quality)
            known[:] = known or [query.log_quality(diversity)]
            return known[0] if positions is None or known[0] is None else known[0][positions]

        marginal = None
        if dataset.kind == "marginal_kernel":
            marginal = cache(lambda: (spectrum_of_marginal(of_dataset, dataset), query.rows))
        default_bandwidth = kernel is not None and self.kernel is not None and self.kernel.lacks_bandwidth
        whole = None
        if default_bandwidth:
            of_rows = partial(similarity_under, of_dataset, dataset)
            whole = GroundSet(dataset.n_items, dataset.dimension, kernel, of_rows, lambda _: None, of_dataset)
        items = GroundSet(
            query.n_items,
            dataset.dimension,
            kernel,
            similarity,
            log_quality,
            of_items,
            default_bandwidth,
            scored,
            marginal,
            narrowed=query.rows is not None,
            whole=whole,
            rows=query.rows,
        )
        return Law(
            items, size=self.size, expected_size=self.expected_size, include=query.include, exclude=query.exclude
        )

    def spectrum_cost(self, n_samples: int | None = None) -> tuple[Cost, float]:
        """What the spectrum costs, or whatever stands in for it for `n_samples`; and the rank or a bound on it."""
        query, dataset, n = self.query, self.query.dataset, self.query.n_items
        rank = n if self.kernel is None else min(n, self.kernel.feature_count(dataset.dimension))
        unknown = rank >= n > ALWAYS_DENSE
        n_conditions = len(query.include) + len(query.exclude)
        if (
            query.scores is None
            and not query.keeps_missing
            and (dataset.stored or n * dataset.dimension < _QUICKLY_HASHED)
        ):
            try:
                memo = PeekingMemo(self.context.cache, dataset)
                law = self._law(memo, memo, resolved_kernel(memo, dataset, self.kernel))
                if law.delicate or law.items.memo is forgetful:  # It has a decomposition of its own.
                    n, long_rank = law.items.n_items, law.resolution.long_rank
                    if long_rank:
                        return Cost(*long_cost(n, long_rank, dataset.dimension)), long_rank
                    rank, unknown = min(n, rank), rank >= n > ALWAYS_DENSE
                elif not (unknown and n_conditions):
                    if n_samples is not None and (prepared := intermediate_route(law, n_samples)) is not None:
                        return Cost(n_samples * prepared.seconds_per_sample + 1e-9 * n, 8 * n), _GUESSED_RANK
                    rank = law.whole_spectrum.rank
                    return Cost(*decomposition_cost(rank, rank)) if n_conditions else Cost(), rank
            except NotInMemoryError as missing:
                if missing.on_disk:
                    return Cost(0.01), _GUESSED_RANK if unknown else rank
        rank = _GUESSED_RANK if unknown else rank
        seconds, memory = decomposition_cost(n, rank)
        seconds += 2e-10 * n * rank * dataset.dimension * (dataset.kind == "features")
        if query.scores is not None or query.rows is not None:  # A Cholesky factor may take the spectrum's place.
            memory = max(memory, 24 * min(n, 5 * rank, sequential.MOST_ITEMS) ** 2)
        if unknown:
            settings = self.context.settings
            seconds, memory = (
                min(seconds, settings.max_request_seconds / 2),
                min(memory, settings.memory_budget_bytes / 4),
            )
        return similarity_cost(self.context, dataset, self.request.kernel, n) + Cost(seconds, memory), rank

    def subsets(self, subsets: list[list[str]]) -> tuple[Subsets, np.ndarray]:
        """Each subset's positions, and whether all its ids are among the items."""
        query, ids = self.query, list(chain.from_iterable(subsets))
        for number, subset in enumerate(subsets):
            if len(set(subset)) < len(subset):
                raise InvalidInputError(f"subsets[{number}] repeats an id; name each item once.")
        positions = query.positions_of(ids)
        if outside := list(dict.fromkeys(ids[index] for index in np.flatnonzero(positions < 0))):
            unknown = [outside[index] for index in np.flatnonzero(query.dataset.rows_of(outside) < 0)]
            if unknown and self.request.on_missing != "skip":
                raise InvalidInputError(f"subsets holds {name_ids(unknown)}, which the dataset lacks; send its ids.")
            query.notes.append(f"subsets holds {name_ids(outside)}, which cannot be drawn: those have probability 0.")
        if not outside and len(set(map(len, subsets))) == 1:
            return positions.reshape(len(subsets), len(subsets[0])), np.full(len(subsets), True)
        bounds = list(accumulate(map(len, subsets), initial=0))
        parts = [positions[start:stop] for start, stop in pairwise(bounds)]
        if not outside:
            return parts, np.full(len(parts), True)
        return [part[part >= 0] for part in parts], np.array([part.min(initial=0) >= 0 for part in parts], bool)

    def answer(self, law: Law, memo: CacheMemo, method: str, *, exact: bool = True) -> dict[str, Any]:
        """The fields that every answer about this law carries."""
        return {
            "method": method,
            "exact": exact and law.exact and (law.kernel is None or law.kernel.approximation is None),
            "kernel": law.kernel,
            "cache": "computed" if law.items.one_off else memo.tier,
            "notes": [*self.query.notes, *law.notes],
        }


def determinants_cost(sizes: Mapping[int, int], dataset: Dataset) -> Cost:
    """What the log-determinants cost, given how many subsets have each size."""
    width = dataset.dimension if dataset.kind != "kernel_matrix" else 1
    seconds = 3e-4 * len(sizes) + sum(
        count * (1e-5 + 3e-10 * size**2 * (size + width + 50)) for size, count in sizes.items()
    )
    return Cost(seconds, 24 * max(sizes, default=0) * (max(sizes, default=0) + width))


def refuse_graph_fields(laplacian: str | None, component: str | None, dataset: Dataset) -> None:
    if laplacian is not None or component is not None:
        raise InvalidInputError(f"laplacian and component apply to a graph, but the data is of kind {dataset.kind}.")
