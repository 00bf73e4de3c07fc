"""The public function: it checks the controls, runs the compiled pass and says what happened."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity, entries
from dppserve.kernels.scores import ScoreType, higher_is_better, in_bands, order_notes
from dppserve.reranking.caps import Cap, quotas_of
from dppserve.reranking.greedy import fill_places
from dppserve.reranking.metrics import Metrics, measure, relevance_kept, worth_of
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector, frozen
from dppserve.runtime.blocks import report

DEFAULT_DIVERSITY = 0.5
DIVERSITY_STEPS = 20
_NONE: Indices = frozen(np.empty(0, np.int64))
_WHOLE = (int, np.integer)
_NO_CAPS = quotas_of((), 0)


class Reranking(NamedTuple):
    """`indices` in display order, each item's `novelty` at its place, and the `diversity` that was used."""

    indices: Indices
    novelty: Floats
    diversity: float
    notes: tuple[str, ...] = ()
    metrics: Metrics | None = None


def rerank(
    features: ArrayLike | Similarity,
    scores: ArrayLike | None,
    size: int = 10,
    diversity: float | None = None,
    *,
    score_type: ScoreType = "similarity",
    kernel: Kernel | None = None,
    quality: ArrayLike | None = None,
    include: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    shown: ArrayLike | None = None,
    window: int | None = None,
    caps: Sequence[Cap] = (),
    min_relevance: float | None = None,
    with_metrics: bool = False,
) -> Reranking:
    """Order up to `size` of n items so that they are both relevant and unlike each other.

    Each place goes to the allowed item with the largest (1 - δ)(z_i + 2 log q_i) + δ log(novelty_i), where δ is the
    `diversity` (0.5), z the standardised `scores` (n,), q the `quality` (n,) and novelty_i = det S_{Y+i} / det S_Y for
    the items Y before it. Ties go to the higher score, then the earlier position. For δ > 0 an item whose novelty is
    below 1e-5 S_ii waits; when only such items are left, Y is emptied. Copies of earlier items come last, and an item
    without a vector keeps the place that its score gives it. The list is exact, rounding aside.

    `score_type` is `similarity` (higher is better), `distance` (lower is better) or `rank` (no scores: best first).

    `features` is (n, d), or a `Similarity`, whose numbers need no second check. The other controls hold positions:

    - `include` is pinned first, and `exclude` is never returned.
    - `shown` is what came before, oldest first, with -1 for an unknown item: part of Y, and never returned.
    - `window` keeps only the items of that many places in Y.
    - `min_relevance` picks δ: the largest of 0, 0.05, ..., 1 that keeps this share of score order's relevance.

    Pinned and shown items that are not candidates go last in `features`, and have no score.

    Costs O(n) plus O(|Y| (d + |Y|)) for each item that comes into question; at δ = 0.5 those are a few a place.

    >>> rerank([[1, 0], [1, 0.01], [0, 1], [1, 1]], [0.9, 0.8, 0.7, 0.1], size=2).indices
    array([0, 2])
    """
    if not isinstance(features, Similarity):
        similarity = Similarity.of_features(features, kernel)
    elif kernel is None:
        similarity = features
    else:
        raise InvalidInputError("kernel goes with features; a Similarity has its own.")
    n_items = len(similarity.form.rows)
    _check_numbers(size, diversity, window, min_relevance)
    scores = higher_is_better(scores, score_type, n_items)
    scores = frozen(np.zeros(n_items)) if scores is None else scores
    exclude = _NONE if exclude is None else as_indices(exclude, "exclude", n_items)
    notes = [*similarity.notes, *order_notes(scores, score_type)]
    pins = _NONE if include is None else as_indices(include, "include", n_items)
    given, n_shown = _NONE, 0
    if include is not None or shown is not None or len(scores) != n_items:
        given, n_shown = _shown_and_pins(shown, pins, exclude, len(scores), n_items, size, notes)
    z, bands = standardised = in_bands(scores)
    relevance = z if quality is None else z + _log_squares(quality, n_items)[: len(z)]
    size, quotas = int(min(size, n_items)), quotas_of(caps, n_items) if caps else _NO_CAPS
    window = -1 if window is None else int(min(window, n_shown + size))
    task = (*similarity.form, rank_bound(similarity), scores, bands, relevance, given, n_shown, pins, exclude, *quotas)
    chosen, novelty = np.empty(size, np.int64), np.empty(size)
    if min_relevance is not None or with_metrics:
        plain = chosen[: fill_places(0.0, 0, *task, chosen, novelty)[0]].copy()
        worth = worth_of(scores, standardised, n_items)
    if min_relevance is None:
        used = DEFAULT_DIVERSITY if diversity is None else float(diversity)
        count, early_rounds, rounds, broken = fill_places(used, window, *task, chosen, novelty)
    else:
        for step in range(DIVERSITY_STEPS, -1, -1):  # Relevance need not fall steadily with δ, so no bisection.
            report("rerank", DIVERSITY_STEPS - step, DIVERSITY_STEPS + 1)
            used = step / DIVERSITY_STEPS
            count, early_rounds, rounds, broken = fill_places(used, window, *task, chosen, novelty)
            if relevance_kept(worth, chosen[:count], plain) >= min_relevance:
                break
    if early_rounds or rounds or broken:
        notes += _describe(early_rounds, rounds, broken)
    if count < size:
        chosen, novelty = chosen[:count], novelty[:count]
        if caps and len(np.setdiff1d(np.arange(len(z)), np.concatenate([given, exclude, chosen]))):
            notes.append(f"The caps allow only {count} items; raise their max, or send more varied candidates.")
    if similarity.form.kind != entries.COSINE and entries.LARGEST in novelty:
        notes.append("A novelty is too large for a double, and is given as the largest one; the order is unaffected.")
    metrics = None
    if with_metrics:
        metrics = Metrics(measure(similarity, worth, chosen, plain), measure(similarity, worth, plain, plain))
    return Reranking(chosen, novelty, used, tuple(notes), metrics)


def rank_bound(similarity: Similarity) -> int:
    """No more items than this are linearly independent under the kernel, missing ones aside."""
    kind, data, rows, degree = similarity.form
    if kind <= entries.LINEAR:
        return data.shape[1]
    if kind == entries.POLYNOMIAL:
        return min(math.comb(data.shape[1] + int(degree), int(degree)), len(rows))
    return len(rows)


def _check_numbers(size: int, diversity: float | None, window: int | None, min_relevance: float | None) -> None:
    if not isinstance(size, _WHOLE) or size < 0:
        raise InvalidInputError(f"size must be a whole number, 0 or more; got {size!r}.")
    if window is not None and (not isinstance(window, _WHOLE) or window < 0):
        raise InvalidInputError(f"window must be a whole number, 0 or more; got {window!r}.")
    if diversity is not None and not 0 <= diversity <= 1:
        raise InvalidInputError(f"diversity must be from 0 to 1; got {diversity}.")
    if min_relevance is not None:
        if not 0 <= min_relevance <= 1:
            raise InvalidInputError(f"min_relevance is a share, from 0 to 1; got {min_relevance}.")
        if diversity is not None:
            raise InvalidInputError(
                "Send min_relevance or diversity, not both: min_relevance picks the diversity for a first page, "
                "and later pages send the diversity that it returned."
            )


def _shown_and_pins(
    shown: ArrayLike | None,
    include: Indices,
    exclude: Indices,
    n_scores: int,
    n_items: int,
    size: int,
    notes: list[str],
) -> tuple[Indices, int]:
    """The shown items followed by the pins that are still to be placed, and how many of the first there are."""
    history = np.asarray(() if shown is None else shown)
    as_indices(history[history != -1] if history.ndim == 1 else history, "shown", n_items)
    pins = dict.fromkeys(include.tolist())
    seen = set(history.tolist())
    if n_scores > n_items or not (seen | pins.keys()).issuperset(range(n_scores, n_items)):
        raise InvalidInputError(f"scores has {n_scores} numbers, but there are {n_items} items; send one per item.")
    if both := pins.keys() & set(exclude.tolist() if pins else ()):
        raise InvalidInputError(f"include and exclude both hold {min(both)}; take it out of one of them.")
    fresh = [pin for pin in pins if pin not in seen]
    if len(fresh) < len(pins):
        notes.append(f"{len(pins) - len(fresh)} of the pins in include are in shown too, and are not returned again.")
    if len(fresh) > size:
        notes.append(f"include has {len(fresh)} pins for {size} places; the last {len(fresh) - size} are left out.")
    return frozen(np.array(history.tolist() + fresh[:size], np.int64)), len(history)


def _log_squares(quality: ArrayLike, n_items: int) -> Floats:
    with np.errstate(divide="ignore"):
        return 2 * np.log(as_vector(quality, "quality", n_items, non_negative=True))


def _describe(early_rounds: int, rounds: int, broken: int) -> list[str]:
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
    if broken:
        notes.append(f"{broken} of the pins in include break a cap, and were placed all the same.")
    return notes
