"""From the ids in a request to numbered items.

A query's items are its distinct candidates that pass the filter, then the included ids that are not among those, then
likewise the shown. With no `candidates`, `filter` or `query` they are the rows of the data, and nothing here costs more
than the request's own length.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import TableRow, best, higher_is_better, log_factors_of, order_notes, require_query_alone
from dppserve.runtime import Cost, Floats, Indices, announce, frozen
from dppserve_service.base.metrics import MISSING_IDS
from dppserve_service.base.waiting import AT_ONCE, leave_event_loop, paced, slices
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.matching import Matcher, possibly_best, scores_for
from dppserve_service.operations.row_table import are_known_and_distinct, first_places
from dppserve_service.schemas.query import BoostSpec, FilterSpec, ScoredFields

_NONE: Indices = frozen(np.empty(0, np.int64))
_IDS_NAMED = 3


@dataclass(slots=True)
class Query:
    """The items of one request. `include`, `exclude` and `shown` hold positions among them."""

    dataset: Dataset
    n_candidates: int
    include: Indices
    exclude: Indices  # Skipped candidates too: they are never chosen, but their scores were sent.
    shown: Indices  # -1 for a place that an unknown item took.
    rows: Indices | None = None  # Each item's row, or -1 if the dataset lacks it. None: all rows, in order.
    indices: Indices | None = None  # Each item's place in what was sent. None: its own position.
    sent: list[str] | None = None  # The request's `candidates`, and then any other id that it added.
    scores: Floats | None = None  # Of the first `n_candidates` items; higher is better.
    boosts: Floats | None = None  # Of the same items.
    notes: list[str] = field(default_factory=list)

    @property
    def n_items(self) -> int:
        return self.dataset.n_items if self.rows is None else len(self.rows)

    @property
    def n_sent(self) -> int:
        """How many places `indices` count."""
        return self.dataset.n_items if self.sent is None else len(self.sent)

    def indices_of(self, positions: Indices) -> Indices:
        """What answers call `indices`: places in `candidates` as sent, or else rows."""
        return positions if self.indices is None else self.indices[positions]

    def ids_of(self, positions: Indices) -> list[str]:
        indices, sent = self.indices_of(positions), self.sent
        return self.dataset.ids_of(indices) if sent is None else _picked(sent, indices)

    def positions_of(self, ids: Sequence[str]) -> Indices:
        """Each id's position among the items, or -1."""
        rows = self.dataset.rows_of(ids)
        if self.rows is None:
            return rows
        announce("Looking up ids", Cost(3e-9 * len(self.rows)))
        positions, unknown = first_places(rows, self.rows), (rows < 0).nonzero()[0]
        if len(unknown):  # Items that the dataset lacks have no rows to tell them apart.
            kept = (self.rows < 0).nonzero()[0][::-1]
            by_id = dict(zip(self.ids_of(kept), kept.tolist(), strict=True))
            positions[unknown] = [by_id.get(ids[index], -1) for index in unknown.tolist()]
        return positions

    def log_factors(self, diversity: float) -> Floats | None:
        """What the scores and boosts add to each item's log quality, if there are any."""
        factors, unscored = log_factors_of(self.scores, self.boosts, diversity), self.n_items - self.n_candidates
        return np.append(factors, np.zeros(unscored)) if unscored and factors is not None else factors

    def keep(self, positions: Indices) -> None:
        """Narrow the candidates to these."""
        self.rows = positions if self.rows is None else self.rows[positions]
        self.scores = None if self.scores is None else self.scores[positions]
        self.indices, self.n_candidates = self.indices_of(positions), len(positions)

    def add(self, ids: list[str], rows: Indices) -> None:
        """Append items that are not candidates. One that was not sent either is numbered after those that were."""
        assert self.rows is not None
        indices = rows
        if self.sent is not None:
            indices = np.full(len(ids), -1)
            if self.indices is not None:  # It may have been sent, and dropped by the filter.
                indices = _sent_items(self.dataset, self.sent).positions_of(ids)
            n_sent, is_new = len(self.sent), indices < 0
            self.sent = self.sent + list(compress(ids, is_new.tolist()))
            indices[is_new] = range(n_sent, len(self.sent))
        self.indices = None if self.indices is None else np.concatenate([self.indices, indices])
        self.rows = np.concatenate([self.rows, rows])


def resolve_query(
    dataset: Dataset,
    request: ScoredFields,
    own_labels: Mapping[str, list[str]] | None = None,
) -> Query:
    """Look up the request's ids and apply `on_missing`. `own_labels` holds attributes with one value a candidate.

    Costs O(ids sent), and a pass over the dataset for a `filter` or `query` that has no `candidates`.
    """
    sought: ArrayLike | TableRow | None = request.query
    if request.query_row is not None or (request.query is not None and "table" in (dataset.encoding or {})):
        leave_event_loop()
        from dppserve_service.ingest.new_rows import read_query  # Arrow is slow to load.

        sought = read_query(dataset, request.query, request.query_row)
    query = _sent_items(dataset, request.candidates)
    if sought is not None:
        require_query_alone(request.scores is not None, request.score_type, has_vectors=dataset.kind == "features")
    if request.scores is not None:
        _check_score_count(len(request.scores), request.candidates, dataset)
        query.scores = np.frombuffer(_packed(request.scores))
    if request.filter:
        _take_filter(query, request.filter, own_labels or {})
    if request.score_type != "similarity":
        query.scores = higher_is_better(query.scores, request.score_type, query.n_candidates)
    if request.candidates is not None:
        _check_candidates(query, request.on_missing, can_keep=sought is None)
    if sought is not None:
        _take_query(query, sought, request.fetch)
    if request.boosts:
        _take_boosts(query, request.boosts, own_labels or {})
    if request.exclude:
        _take_excluded(query, request.exclude)
    if request.include:
        positions = place_items(query, request, "include", request.include)
        query.include = positions[positions >= 0]
    return query


class Allowed(NamedTuple):
    """Known and distinct `rows` in the order sent (None: all), and what answers call each (None: the row itself)."""

    rows: Indices | None
    indices: Indices | None

    def indices_of(self, rows: Indices) -> Indices:
        """What answers call some of the allowed `rows`, in any shape."""
        if self.rows is None or self.indices is None:
            return rows
        order = np.argsort(self.rows)
        return self.indices[order[np.searchsorted(self.rows, rows, sorter=order)]]


def allowed_rows(
    dataset: Dataset, candidates: list[str] | None, filter: list[FilterSpec] | None, notes: list[str]
) -> Allowed:
    """The items that a call without scores may choose from. Ids that the dataset lacks are skipped, with a note."""
    query = _sent_items(dataset, candidates)
    query.notes = notes
    if filter:
        _take_filter(query, filter, {})
    if candidates is None:
        return Allowed(query.rows, None)
    _check_candidates(query, "keep", can_keep=False)
    return Allowed(query.rows, query.indices_of(np.arange(query.n_candidates)))


def known_rows(dataset: Dataset, ids: Sequence[str], name: str) -> Indices:
    """The row of each id in the request's field `name`. Refuses one that the dataset lacks."""
    rows = dataset.rows_of(ids)
    if unknown := _not_found(ids, rows):
        raise InvalidInputError(f"{name} holds {name_ids(unknown)}, which the dataset lacks; send ids that it holds.")
    return rows


def present_rows(dataset: Dataset, ids: Sequence[str], name: str, notes: list[str]) -> Indices:
    """The rows of the ids in the request's field `name`. Those that the dataset lacks are skipped, with a note."""
    rows = dataset.rows_of(ids)
    if unknown := _not_found(ids, rows):
        _report_missing(notes, name, unknown, "skip")
    return rows[rows >= 0]


def score_notes(query: Query, request: ScoredFields) -> list[str]:
    """Notes on scores that may not say what their sender meant."""
    if request.has_query:
        return []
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


def _not_found(ids: Sequence[str], found: Indices) -> list[str]:
    """Those of `ids` for which -1 was `found`."""
    return _picked(ids, (found < 0).nonzero()[0])


def _picked(ids: Sequence[str], indices: Indices) -> list[str]:
    return [ids[index] for index in (indices.tolist() if len(indices) <= AT_ONCE else indices)]


def _packed(scores: Sequence[float]) -> bytes:
    """As doubles, at twice the speed of `np.array`."""
    return struct.pack(f"{len(scores)}d", *scores) if len(scores) <= AT_ONCE else b"".join(map(_packed, slices(scores)))


def _distinct(ids: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(paced(ids)))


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


def _sent_items(dataset: Dataset, candidates: list[str] | None) -> Query:
    if candidates is None:
        return Query(dataset, dataset.n_items, _NONE, _NONE, _NONE)
    return Query(dataset, len(candidates), _NONE, _NONE, _NONE, dataset.rows_of(candidates), None, candidates)


def _take_filter(query: Query, filter: list[FilterSpec], own_labels: Mapping[str, list[str]]) -> None:
    passing = Matcher(query.dataset, query.rows, own_labels).passing(filter)
    if not len(passing):
        query.notes.append("No item passes filter. Values must match exactly, capitals too.")
    if len(passing) < query.n_candidates:
        query.keep(passing)


def _check_candidates(query: Query, on_missing: str, *, can_keep: bool) -> None:
    """Drop repeats, and see to ids that the dataset lacks. Those are dropped too unless the call `can_keep` them."""
    assert query.rows is not None
    if are_known_and_distinct(rows := query.rows):
        return
    firsts, unknown = first_places(rows, rows), np.flatnonzero(rows < 0)
    firsts[unknown] = query.positions_of(query.ids_of(unknown))
    if (is_repeat := firsts != np.arange(len(firsts))).any():
        query.notes.append(
            f"candidates repeats {name_ids(_distinct(query.ids_of(firsts[is_repeat])))}; the first of each counts."
        )
        query.keep(np.flatnonzero(~is_repeat))
    missing = np.flatnonzero(query.rows < 0)
    if len(missing) == query.n_candidates and on_missing == "keep":
        MISSING_IDS.inc(len(missing))
        raise InvalidInputError(
            f"The dataset has none of the candidates ({name_ids(query.ids_of(missing))}); send ids that it holds. "
            'Data sent without ids has the ids "0", "1", ...'
        )
    if not len(missing):
        return
    fate = on_missing if can_keep or on_missing == "error" else "skip"
    _report_missing(query.notes, "candidates", query.ids_of(missing), fate)
    if not can_keep:
        query.keep(np.flatnonzero(query.rows >= 0))
    elif on_missing == "skip":
        query.exclude = missing


def _take_query(query: Query, sought: ArrayLike | TableRow, fetch: int) -> None:
    if query.sent is None and (likely := possibly_best(sought, query.dataset, query.rows, fetch)) is not None:
        query.keep(likely)
    query.scores = scores_for(sought, query.dataset, query.rows)
    if query.sent is None:
        query.keep(best(query.scores, fetch))


def _take_boosts(query: Query, boosts: list[BoostSpec], own_labels: Mapping[str, list[str]]) -> None:
    query.boosts, matcher = np.zeros(query.n_candidates), Matcher(query.dataset, query.rows, own_labels, query.indices)
    for number, boost in enumerate(boosts):
        if boost.ids is not None:
            query.boosts[_positions_or_note(query, boost.ids, f"boosts[{number}]", "lifts")] += boost.by
        elif boost.attribute is not None and boost.value is not None:
            query.boosts[matcher.having(boost.attribute, [boost.value])] += boost.by


def _take_excluded(query: Query, ids: list[str]) -> None:
    both = np.sort(np.append(query.exclude, _positions_or_note(query, ids, "exclude", "excludes")))
    query.exclude = both[np.diff(both, prepend=-1) > 0]  # `np.unique` would hold the GIL.


def _positions_or_note(query: Query, ids: list[str], name: str, verb: str) -> Indices:
    """The positions of those `ids` that are among the items. Those that are no item's at all get a note."""
    positions = query.positions_of(ids)
    outside = _not_found(ids, positions)
    if outside and (unknown := _distinct(_not_found(outside, query.dataset.rows_of(outside)))):
        query.notes.append(f"{name} holds {name_ids(unknown)}, but no item has such an id, so it {verb} nothing.")
    return positions[positions >= 0]


def place_items(query: Query, request: ScoredFields, name: str, sent: Sequence[str]) -> Indices:
    """The positions of the distinct ids that the field `name` puts in the answer, added if need be; -1 if skipped."""
    ids = _distinct(sent)
    if len(ids) < len(sent):
        query.notes.append(f"{name} repeats an id; the first counts.")
    if request.exclude and (both := set(ids).intersection(paced(request.exclude))):
        raise InvalidInputError(f"{name} and exclude both hold {name_ids(sorted(both))}; take each out of one of them.")
    keeps_unknown = request.on_missing == "keep" and query.sent is not None
    positions, added = _find_or_add(query, ids, name if keeps_unknown else None)
    if added:
        where = "which is no candidate" if request.has_query or request.filter else "which candidates lacks"
        query.notes.append(f"{name} holds {name_ids(added)}, {where}: added without a score.")
    if len(query.exclude):
        positions[np.isin(positions, query.exclude)] = -1
    if unknown := _not_found(ids, positions):
        _report_missing(query.notes, name, unknown, "skip" if request.on_missing == "skip" else "error")
    return positions


def take_shown(query: Query, ids: Sequence[str], on_missing: str) -> None:
    """Set the query's `shown`, adding the items that it lacks."""
    positions, _ = _find_or_add(query, ids)
    if unknown := _not_found(ids, positions):
        _report_missing(query.notes, "shown", unknown, on_missing)
    query.shown = positions[positions >= 0] if on_missing == "skip" else positions


def _find_or_add(query: Query, ids: Sequence[str], kept_for: str | None = None) -> tuple[Indices, list[str]]:
    """Each id's position or -1, and the ids that were appended for it: unknown ones only if `kept_for` a field."""
    positions = query.positions_of(ids)
    if query.rows is None or not (outside := _not_found(ids, positions)):
        return positions, []
    rows = query.dataset.rows_of(outside := _distinct(outside))
    kept = (rows >= 0) | (kept_for is not None)
    added = list(compress(outside, kept.tolist()))
    if kept_for and (unknown := _not_found(outside, rows)):
        _report_missing(query.notes, kept_for, unknown, "keep")
    numbers = dict(zip(added, count(query.n_items)))
    query.add(added, rows[kept])
    return np.array([numbers.get(id_, at) for id_, at in zip(ids, positions.tolist(), strict=True)], np.int64), added


def _report_missing(notes: list[str], name: str, ids: list[str], on_missing: str) -> None:
    MISSING_IDS.inc(len(ids))
    lack = f"{name} holds {name_ids(ids)}, which the dataset lacks"
    if on_missing == "error":
        raise InvalidInputError(f"{lack}; send ids that it holds, or set on_missing to skip.")
    notes.append(f"{lack}: {'skipped' if on_missing == 'skip' else 'kept, though it cannot be compared'}.")
