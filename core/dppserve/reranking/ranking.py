"""The public function: it checks the controls, runs the compiled pass and says what happened."""

import math
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import Filter, Kernel, Similarity, entries
from dppserve.kernels.frames import read_frame
from dppserve.kernels.scores import ScoreType, Standardised, higher_is_better, in_bands, order_notes
from dppserve.kernels.search import DEFAULT_FETCH
from dppserve.reranking import state
from dppserve.reranking.cost import DEFAULT_DIVERSITY, DIVERSITY_STEPS, search_cost
from dppserve.reranking.greedy import fill_places
from dppserve.reranking.ledger import MOST_TRIES
from dppserve.reranking.metrics import Metrics, measure, relevance_kept, worth_of
from dppserve.reranking.rules import NO_RULES, Blend, Cap, Quota, RuleTable, Slot, given_places, rule_table
from dppserve.reranking.shortlist import Shortlist
from dppserve.runtime.arrays import Floats, Indices, Seed, as_indices, as_vector, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import announce
from dppserve.runtime.streams import key_of

Strategy = Literal["dpp", "coverage", "mmr"]

_STRATEGIES = {"dpp": state.DPP, "coverage": state.COVERAGE, "mmr": state.MMR}
_NONE: Indices = frozen(np.empty(0, np.int64))
_NO_BOOSTS: Floats = frozen(np.empty(0))
_NO_SINGLES, _NO_DOUBLES = frozen(np.empty((0, 0), np.float32)), frozen(np.empty((0, 0)))
_NO_SCORES = "There are no scores, so only variety counts. To choose items that represent the rest, use select."
_WHOLE = (int, np.integer)
# The relevance of quality 0, and the most that a boost adds: beyond any other, yet safe to add up.
_BOUNDLESS = 1e150


class Reranking(NamedTuple):
    """`indices` in display order, each item's `novelty` at its place, and the `diversity` that was used.

    At a temperature, `probability` has the chance that each item had of its place, given the places before it.
    """

    indices: Indices
    novelty: Floats
    diversity: float
    notes: tuple[str, ...] = ()
    metrics: Metrics | None = None
    probability: Floats | None = None


def rerank(
    features: ArrayLike | Similarity,
    scores: ArrayLike | None = None,
    size: int = 10,
    diversity: float | None = None,
    *,
    strategy: Strategy = "dpp",
    score_type: ScoreType = "similarity",
    query: ArrayLike | None = None,
    fetch: int = DEFAULT_FETCH,
    filter: Sequence[Filter] = (),
    kernel: Kernel | None = None,
    blend: Sequence[Blend] = (),
    quality: ArrayLike | None = None,
    boosts: ArrayLike | None = None,
    include: ArrayLike | None = None,
    slots: Sequence[Slot] = (),
    exclude: ArrayLike | None = None,
    shown: ArrayLike | None = None,
    window: int | None = None,
    max_similarity: float | None = None,
    caps: Sequence[Cap] = (),
    quotas: Sequence[Quota] = (),
    temperature: float = 0.0,
    rng: Seed = None,
    min_relevance: float | None = None,
    with_metrics: bool = False,
) -> Reranking:
    """Order up to `size` of n items so that they are both relevant and unlike each other.

    Each place goes to the allowed item with the largest gain; ties go to the higher score, then the earlier position.
    With δ the `diversity` (0.5), Y the items before the place, and r the standardised `scores` (n,) plus `boosts` (n,)
    plus twice the log of `quality` (n,), the gain is by `strategy`:

    - `dpp`: (1 - δ) r_i + δ log(novelty_i), where novelty_i = det S_{Y+i} / det S_Y.
    - `coverage`: (1 - δ) r_i + δ (how typical i is of an intent, less its overlap with Y).
    - `mmr`: (1 - δ) score_i - δ (its largest similarity to Y).

    `score_type` is `similarity` (higher is better), `distance` (lower is better) or `rank` (no scores: best first).
    `features` is (n, d), or a `Similarity`, whose numbers need no second check. The other controls hold positions:

    - Only items that pass the `filter` are candidates; with a `query` (d,), the `fetch` whose cosine with it is best.
      For a data frame, a record is a query too, and the score is 1 / (1 + distance).
    - `include` is pinned first, `slots` stand at their positions, and `exclude` is never returned.
    - `shown` is what came before, oldest first, with -1 for an unknown item: part of Y, and never returned.
    - `window` keeps only the items of that many places in Y.
    - `max_similarity`, `caps` and `quotas` say which items are allowed, and `blend` mixes labels into S.
    - `temperature` above 0 draws each free place with a chance in proportion to exp(gain / temperature).
    - `min_relevance` picks δ: the largest of 0, 0.05, ..., 1 that keeps this share of score order's relevance.

    Pinned and shown items that are not candidates go last in `features`, and have no score.

    The list is exact, rounding aside. It costs O(n) plus O(|Y| (d + |Y|)) for each item that comes into question.

    >>> rerank([[1, 0], [1, 0.01], [0, 1], [1, 1]], [0.9, 0.8, 0.7, 0.1], size=2).indices
    array([0, 2])
    """
    short = None
    notes: list[str] = []
    if hasattr(features, "columns"):
        features, kernel, query, notes, _ = read_frame(features, kernel, query)
    if filter or query is not None:
        named = include, [item for item, _ in slots], shown
        short = Shortlist(features, scores, score_type, kernel, (filter, query, fetch), named)
        notes += ["No item passes filter."] if filter and not len(short.candidates) else []
        similarity, scores, slots = short.similarity, short.scores, short.slots(slots)
        include, shown, exclude = short.positions(include), short.positions(shown), short.positions(exclude)
        quality, boosts = (
            short.numbers(quality, "quality", short.items),
            short.numbers(boosts, "boosts", short.candidates),
        )
        blend, caps, quotas, exclude = short.rules(blend), short.rules(caps), short.rules(quotas), exclude[exclude >= 0]
    elif not isinstance(features, Similarity):
        similarity = Similarity.of_features(features, kernel)
    elif kernel is None:
        similarity = features
    else:
        raise InvalidInputError("kernel goes with features; a Similarity has its own.")
    kind, data, rows, parameter = similarity.form
    n_items = len(rows)
    _check_numbers(strategy, size, diversity, window, max_similarity, temperature, min_relevance)
    n_candidates = n_items if short is None else len(short.candidates)
    scores = higher_is_better(scores, score_type, n_candidates)
    notes += similarity.notes
    notes += [_NO_SCORES] if scores is None else order_notes(scores, score_type)
    scores = frozen(np.zeros(n_candidates)) if scores is None else scores

    exclude = _NONE if exclude is None else as_indices(exclude, "exclude", n_items)
    given, pins, n_shown = _NONE, _NONE, 0
    if include is not None or shown is not None or slots or len(scores) != n_items:
        history, pins = _shown_and_pins(shown, include, slots, len(scores), n_items)
        last = max((position for _, position in slots if position < size), default=0)
        size = min(size, max(n_items, min(last, n_items + len(slots)) + 1))
        given = given_places(history, pins[: len(pins) - len(slots)], slots, exclude, size, notes)
        n_shown = len(history)
    size = int(size) if size <= n_items or len(given) else n_items
    table = rule_table(blend, caps, quotas, n_items, n_shown + size) if blend or caps or quotas else NO_RULES
    window = n_shown + size if window is None else int(min(window, n_shown + size))

    standardised = in_bands(scores)
    relevance, lifts = standardised.z, _NO_BOOSTS
    if quality is not None or boosts is not None or strategy == "mmr":
        relevance, lifts = _relevance(scores, standardised, quality, boosts, n_items, strategy, score_type)
    single, double = (data, _NO_DOUBLES) if data.itemsize == 4 else (_NO_SINGLES, data)
    rank = n_items if blend else _rank_bound(similarity)
    most_alike = 1.0 if max_similarity is None else float(max_similarity)
    chosen, figures = np.empty(size, np.int64), np.empty((2, size))
    key = key_of(rng) if temperature else 0
    task: Any = (key, _STRATEGIES[strategy], most_alike, kind, single, double, rows, parameter, rank, scores)
    task += (standardised.bands, relevance, lifts, given, n_shown, pins, exclude, *table, chosen, figures)
    shape = data.shape[1], n_items, size, len(table.rules), most_alike < 1

    if min_relevance is not None or with_metrics:
        plain = chosen[: _fill(0.0, 0, 0.0, task, shape)[0]].copy()
        worth = worth_of(scores, standardised, n_items)
    if min_relevance is None:
        used = DEFAULT_DIVERSITY if diversity is None else float(diversity)
        count, *events = _fill(used, window, float(temperature), task, shape)
    else:
        for step in range(DIVERSITY_STEPS, -1, -1):  # Relevance need not fall steadily with δ, so no bisection.
            report("rerank", DIVERSITY_STEPS - step, DIVERSITY_STEPS + 1)
            used = step / DIVERSITY_STEPS
            count, *events = _fill(used, window, 0.0, task, shape)
            if relevance_kept(worth, chosen[:count], plain) >= min_relevance:
                break

    chosen, novelty = chosen[:count], figures[0, :count]
    if any(events) or table is not NO_RULES or slots:
        notes += _describe(events, table, quotas, slots, chosen)
    if count < size and len(np.setdiff1d(np.arange(len(scores)), np.concatenate([given, pins, exclude, chosen]))):
        notes.append(_describe_short(count, caps, max_similarity))
    if kind != entries.COSINE and entries.LARGEST in novelty:
        notes.append("A novelty is too large for a double, and is given as the largest one; the order is unaffected.")
    metrics = None
    if with_metrics:
        metrics = Metrics(measure(similarity, worth, chosen, plain), measure(similarity, worth, plain, plain))
    chosen = chosen if short is None else short.items[chosen]
    probability = figures[1, :count] if temperature else None
    return Reranking(chosen, novelty, used, tuple(notes), metrics, probability)


def _fill(
    diversity: float, window: int, temperature: float, task: Any, shape: tuple[int, int, int, int, bool]
) -> tuple[int, int, int, int]:
    """`fill_places` on the `task`. A long search for the quotas is announced first, at the cost of this `shape`."""
    outcome = fill_places(diversity, window, temperature, MOST_TRIES + shape[1], *task)
    if outcome[0] >= 0:
        return outcome
    announce("Meeting the quotas", search_cost(*shape), "Send fewer quotas or candidates.")
    return fill_places(diversity, window, temperature, sys.maxsize, *task)


def _rank_bound(similarity: Similarity) -> int:
    """No more items than this are linearly independent under the kernel, missing ones aside."""
    kind, data, rows, degree = similarity.form
    if kind <= entries.LINEAR:
        return data.shape[1]
    if kind == entries.POLYNOMIAL:
        return min(math.comb(data.shape[1] + int(degree), int(degree)), len(rows))
    return len(rows)


def _check_numbers(
    strategy: str,
    size: int,
    diversity: float | None,
    window: int | None,
    max_similarity: float | None,
    temperature: float,
    min_relevance: float | None,
) -> None:
    if strategy not in _STRATEGIES:
        raise InvalidInputError(f"strategy must be dpp, coverage or mmr; got {strategy!r}.")
    if not isinstance(size, _WHOLE) or size < 0:
        raise InvalidInputError(f"size must be a whole number, 0 or more; got {size!r}.")
    if window is not None and (not isinstance(window, _WHOLE) or window < 0):
        raise InvalidInputError(f"window must be a whole number, 0 or more; got {window!r}.")
    if diversity is not None and not 0 <= diversity <= 1:
        raise InvalidInputError(f"diversity must be from 0 to 1; got {diversity}.")
    if max_similarity is not None and not -1 <= max_similarity <= 1:
        raise InvalidInputError(f"max_similarity must be from -1 to 1; got {max_similarity}.")
    if not 0 <= temperature < math.inf:
        raise InvalidInputError(f"temperature must be a finite number, 0 or more; got {temperature}.")
    if min_relevance is None:
        return
    if not 0 <= min_relevance <= 1:
        raise InvalidInputError(f"min_relevance is a share, from 0 to 1; got {min_relevance}.")
    if diversity is not None:
        raise InvalidInputError(
            "Send min_relevance or diversity, not both: min_relevance picks the diversity for a first page, "
            "and later pages send the diversity that it returned."
        )
    if temperature:
        raise InvalidInputError(
            "Send min_relevance or temperature, not both: picking among drawn lists would falsify their probabilities. "
            "Find the diversity first, then draw with it."
        )


def _shown_and_pins(
    shown: ArrayLike | None, include: ArrayLike | None, slots: Sequence[Slot], n_scores: int, n_items: int
) -> tuple[Indices, Indices]:
    """The checked history, and the items of `include` followed by those of `slots`."""
    history = _NONE if shown is None else np.asarray(shown)
    if shown is not None:
        as_indices(history[history != state.UNKNOWN] if history.ndim == 1 else history, "shown", n_items)
    pins = _NONE if include is None else as_indices(include, "include", n_items)
    if slots:
        pins = frozen(np.concatenate([pins, as_indices([item for item, _ in slots], "slots", n_items)]))
    if n_scores > n_items or not {*history.tolist(), *pins.tolist()}.issuperset(range(n_scores, n_items)):
        raise InvalidInputError(f"scores has {n_scores} numbers, but there are {n_items} items; send one per item.")
    return history.astype(np.int64), pins


def _relevance(
    scores: Floats,
    standardised: Standardised,
    quality: ArrayLike | None,
    boosts: ArrayLike | None,
    n_items: int,
    strategy: Strategy,
    score_type: ScoreType,
) -> tuple[Floats, Floats]:
    """Each candidate's relevance with its quality, and its boost, in the strategy's unit."""
    relevance, unit = standardised.z, 1.0
    if strategy == "mmr":  # It takes scores as they are, so quality and boosts count in their deviations.
        relevance = np.linspace(1, 0, len(scores)) if score_type == "rank" else scores.copy()
        if len(scores) and (quality is not None or boosts is not None):
            unit = float(relevance[standardised.bands == 0].clip(-_BOUNDLESS, _BOUNDLESS).std()) or 1.0
    if quality is not None:
        with np.errstate(divide="ignore"):
            logs = np.log(as_vector(quality, "quality", n_items, non_negative=True)[: len(scores)])
        relevance = relevance + unit * np.maximum(2 * logs, -_BOUNDLESS)
    if boosts is None:
        return relevance, _NO_BOOSTS
    return relevance, frozen(unit * as_vector(boosts, "boosts", len(scores)).clip(-_BOUNDLESS, _BOUNDLESS))


def _describe(
    events: list[int],
    table: RuleTable,
    quotas: Sequence[Quota],
    slots: Sequence[Slot],
    chosen: Indices,
) -> list[str]:
    """A note for each kind of new round, and for each rule that gave way."""
    early_rounds, rounds, n_broken = events
    notes = []
    if early_rounds:
        notes.append(
            f"shown holds more items than the kernel can tell apart, so {early_rounds} new round(s) started within it: "
            "only the items since the last of them count. Set a window to forget items one at a time."
        )
    if rounds:
        notes.append(
            f"{rounds} new round(s) started, when every item left added nothing to those before it; "
            "novelty is measured within a round."
        )
    if n_broken:
        notes.append(
            f"{n_broken} of the items in include or slots break a cap or max_similarity, and were placed all the same."
        )
    missed = table.rules["n_missed"][table.n_blends :].tolist()
    for number, count in enumerate(missed[: table.n_caps]):
        if count:
            notes.append(f"caps[{number}] is soft, and gave way for {count} result(s) so that the list is full.")
    for number, (quota, count) in enumerate(zip(quotas, missed[table.n_caps :], strict=True)):
        if count:
            notes.append(
                f"quotas[{number}] gave way: the list is {count} short of {quota.min} with {quota.value!r}, "
                "since the candidates and the other rules allow no more."
            )
    positions = {item: position for position, item in enumerate(chosen.tolist())} if slots else {}
    if n_moved := sum(positions.get(item, position) != position for item, position in slots):
        notes.append(f"{n_moved} of the items in slots moved up, since too few results come before them.")
    return notes


def _describe_short(count: int, caps: Sequence[Cap], max_similarity: float | None) -> str:
    if max_similarity is None:
        return f"The caps allow only {count} items; raise their max, make them soft, or send more varied candidates."
    rules = "The caps and max_similarity allow" if caps else "max_similarity allows"
    return f"{rules} only {count} items; loosen that, or send more varied candidates."
