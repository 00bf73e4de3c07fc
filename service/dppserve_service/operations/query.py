"""From the ids in a request to numbered items.

A query's items are its distinct candidates, then the included ids that are not candidates, then likewise the shown.
Without `candidates` they are the rows of the data, and nothing here costs more than the request's own length.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import higher_is_better, log_quality_from_scores, order_notes
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.compiled import compiled
from dppserve_service.base.metrics import MISSING_IDS
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.schemas.query import CandidateFields

_NONE: Indices = frozen(np.empty(0, np.int64))
_IDS_NAMED = 3
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@dataclass(slots=True)
class Query:
    """The items of one request. `include`, `exclude` and `shown` hold positions among them."""

    dataset: Dataset
    n_candidates: int
    include: Indices
    exclude: Indices  # Skipped candidates too: they are never chosen, but their scores were sent.
    shown: Indices  # -1 for a place that an unknown item took.
    rows: Indices | None = None  # Each item's row, or -1 if the dataset lacks it. None: all rows, in order.
    ids: list[str] | None = None  # None when `rows` is.
    indices: Indices | None = None  # Each item's place in `candidates`. None: its own position.
    n_repeated: int = 0
    keeps_missing: bool = False  # Whether a candidate that the dataset lacks may be chosen.
    scores: Floats | None = None  # Of the first `n_candidates` items; higher is better.
    notes: list[str] = field(default_factory=list)
    _positions: dict[str, int] | None = None

    @property
    def n_items(self) -> int:
        return self.dataset.n_items if self.rows is None else len(self.rows)

    def indices_of(self, positions: Indices) -> Indices:
        """What answers call `indices`: places in `candidates` as sent, or else rows."""
        return positions if self.indices is None else self.indices[positions]

    def ids_of(self, positions: Indices) -> list[str]:
        ids = self.ids
        return self.dataset.ids_of(positions) if ids is None else [ids[position] for position in positions.tolist()]

    def positions_of(self, ids: Sequence[str]) -> Indices:
        """Each id's position among the items, or -1."""
        if self.ids is None:
            return self.dataset.rows_of(list(ids))
        if self._positions is None or len(self._positions) != len(self.ids):
            self._positions = dict(zip(self.ids, range(len(self.ids)), strict=True))
        return np.array([self._positions.get(id_, -1) for id_ in ids], np.int64)

    def log_factors(self, diversity: float) -> Floats | None:
        """What the scores add to each item's log quality, if there are any."""
        if self.scores is None:
            return None
        factors, unscored = log_quality_from_scores(self.scores, diversity), self.n_items - self.n_candidates
        return np.append(factors, np.zeros(unscored)) if unscored else factors


def resolve_query(dataset: Dataset, request: CandidateFields, shown: Sequence[str] = ()) -> Query:
    """Look up the request's ids and apply `on_missing`. Costs O(ids sent)."""
    query = Query(dataset, dataset.n_items, _NONE, _NONE, _NONE)
    if request.scores is not None:
        _check_score_count(len(request.scores), request.candidates, dataset)
        query.scores = np.frombuffer(struct.pack(f"{len(request.scores)}d", *request.scores))  # Twice np.array's speed.
    if request.score_type != "similarity":
        n_sent = dataset.n_items if request.candidates is None else len(request.candidates)
        query.scores = higher_is_better(query.scores, request.score_type, n_sent)
    if request.candidates is not None:
        _take_candidates(query, request.candidates, request.on_missing)
    if request.exclude:
        _take_excluded(query, request.exclude)
    if request.include:
        _take_included(query, request)
    if shown:
        _take_shown(query, shown, request.on_missing)
    return query


def score_notes(query: Query, request: CandidateFields) -> list[str]:
    """Notes on scores that may not say what their sender meant."""
    if query.scores is not None:
        return order_notes(query.scores, request.score_type)
    if request.candidates:
        return [
            "candidates has no scores, so all count as equally good. If the best come first, set score_type to rank."
        ]
    return []


def name_ids(ids: Sequence[str]) -> str:
    """The first few of `ids`, for a message."""
    named = ", ".join(repr(id_[:80]) for id_ in ids[:_IDS_NAMED])
    return named if len(ids) <= _IDS_NAMED else f"{named} and {len(ids) - _IDS_NAMED} more"


def _check_score_count(n_scores: int, candidates: list[str] | None, dataset: Dataset) -> None:
    if candidates is not None and n_scores != len(candidates):
        raise InvalidInputError(
            f"scores has {n_scores} numbers, but candidates has {len(candidates)} ids; send one score per candidate."
        )
    if candidates is None and n_scores != dataset.n_items:
        raise InvalidInputError(
            f"scores has {n_scores} numbers, but the data has {dataset.n_items} items; send one score per item, "
            "or name the scored items in candidates."
        )


def _take_candidates(query: Query, ids: list[str], on_missing: str) -> None:
    rows = query.dataset.rows_of(ids)
    query.ids, query.rows, query.n_candidates = ids, rows, len(ids)
    if _are_known_and_distinct(rows):
        return
    firsts = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))
    if len(firsts) < len(ids):
        repeated = list(dict.fromkeys(id_ for index, id_ in enumerate(ids) if firsts[id_] != index))
        query.notes.append(f"candidates repeats {name_ids(repeated)}; the first of each counts.")
        kept = np.array(sorted(firsts.values()), np.int64)
        rows = rows[kept]
        query.ids, query.rows, query.n_candidates = [ids[index] for index in kept.tolist()], rows, len(kept)
        query.scores = None if query.scores is None else query.scores[kept]
        query.indices, query.n_repeated = kept, len(ids) - len(kept)
    missing = np.flatnonzero(rows < 0)
    if len(missing) == query.n_candidates and on_missing == "keep":
        MISSING_IDS.inc(len(missing))
        raise InvalidInputError(
            f"The dataset has none of the candidates ({name_ids(ids)}); send ids that it holds. "
            'Data sent without ids has the ids "0", "1", ...'
        )
    if len(missing):
        _report_missing(query, "candidates", query.ids_of(missing), on_missing)
        query.exclude = missing if on_missing == "skip" else _NONE
        query.keeps_missing = on_missing == "keep"


@compiled
def _are_known_and_distinct(rows: Indices) -> bool:
    bits = 1
    while 1 << bits < 4 * len(rows):
        bits += 1
    seen = np.zeros(1 << bits, np.int64)
    for row in rows:
        slot = np.int64(np.uint64(row) * _GOLDEN_RATIO >> np.uint64(64 - bits))
        while seen[slot] and seen[slot] != row + 1:
            slot = (slot + 1) & (len(seen) - 1)
        if row < 0 or seen[slot]:
            return False
        seen[slot] = row + 1
    return True


def _take_excluded(query: Query, ids: list[str]) -> None:
    positions = query.positions_of(ids)
    query.exclude = np.union1d(query.exclude, positions[positions >= 0])
    if outside := list(dict.fromkeys(ids[index] for index in np.flatnonzero(positions < 0).tolist())):
        unknown = [outside[index] for index in np.flatnonzero(query.dataset.rows_of(outside) < 0).tolist()]
        if unknown:
            query.notes.append(
                f"exclude holds {name_ids(unknown)}, but no item has such an id, so it excludes nothing."
            )


def _take_included(query: Query, request: CandidateFields) -> None:
    ids = list(dict.fromkeys(request.include or ()))
    if len(ids) < len(request.include or ()):
        query.notes.append("include repeats an id; the first counts.")
    excluded = set(request.exclude or ())
    if both := [id_ for id_ in ids if id_ in excluded]:
        raise InvalidInputError(f"include and exclude both hold {name_ids(both)}; take each out of one of them.")
    if added := _add_items(query, ids, unknown_too=request.on_missing == "keep"):
        query.notes.append(
            f"include holds {name_ids(added)}, which candidates lacks: "
            "added without a score, and numbered after the candidates."
        )
    positions = query.positions_of(ids)
    unknown = (positions < 0) | np.isin(positions, query.exclude)
    if unknown.any():
        names = [ids[index] for index in np.flatnonzero(unknown)]
        _report_missing(query, "include", names, "skip" if request.on_missing == "skip" else "error")
    query.include = positions[~unknown]


def _take_shown(query: Query, ids: Sequence[str], on_missing: str) -> None:
    _add_items(query, ids)
    positions = query.positions_of(ids)
    unknown = positions < 0
    if unknown.any():
        _report_missing(query, "shown", [ids[index] for index in np.flatnonzero(unknown).tolist()], on_missing)
    query.shown = positions[~unknown] if on_missing == "skip" else positions


def _add_items(query: Query, ids: Sequence[str], *, unknown_too: bool = False) -> list[str]:
    """Append those of `ids` that the query lacks and the dataset holds (or not, if `unknown_too`), and return them."""
    if query.ids is None or query.rows is None:
        return []
    outside = list(dict.fromkeys(ids[index] for index in np.flatnonzero(query.positions_of(ids) < 0).tolist()))
    if not outside:
        return []
    rows = query.dataset.rows_of(outside)
    kept = (rows >= 0) | unknown_too
    added = [outside[index] for index in np.flatnonzero(kept)]
    if unknown_too and rows.min() < 0:
        _report_missing(query, "include", [outside[index] for index in np.flatnonzero(rows < 0)], "keep")
    if query.indices is not None:
        first = len(query.ids) + query.n_repeated
        query.indices = np.concatenate([query.indices, np.arange(first, first + len(added))])
    query.ids, query.rows = query.ids + added, np.concatenate([query.rows, rows[kept]])
    return added


def _report_missing(query: Query, name: str, ids: list[str], on_missing: str) -> None:
    MISSING_IDS.inc(len(ids))
    lack = f"{name} holds {name_ids(ids)}, which the dataset lacks"
    if on_missing == "error":
        raise InvalidInputError(f"{lack}; send ids that it holds, or set on_missing to skip.")
    query.notes.append(f"{lack}: {'skipped' if on_missing == 'skip' else 'kept, though it cannot be compared'}.")
