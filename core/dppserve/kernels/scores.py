"""Relevance scores on any scale, turned into z-scores and qualities.

A boost of +100 or a mask of -1e9 among cosines would flatten every other z-score. So the sorted scores are first cut
into bands, at gaps that ordinary scores do not have, and each band is standardised on its own. Ordinary scores are a
single band. A band always goes before those below it, whatever the diversity.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Indices, as_flat, frozen, require_finite
from dppserve.runtime.compiling import compiled, lean, vectorised

ScoreType = Literal["similarity", "distance", "rank"]

# What each band adds to z: more than any z-score or log novelty, yet little enough to leave them twelve digits.
BAND_STEP = 1e4
# A gap is a cliff once it is this many times as wide as the scores beside it.
_CLIFF = 8.0
# The same, when all scores below the gap are equal, as those of a mask are. No narrower gap is ever a cliff.
_CLIFF_TO_MASK = 2.0
# The same, when nothing else about the scores below suggests a mask.
_CLIFF_TO_ANYTHING = 1000.0
# A few scores can lie close together by chance. The cliff is widened until that explains one list in this many.
_ODDS = 1e4
_RANK_OFFSET = 60
_FEWEST_TO_SHOW_ORDER = 4


class Standardised(NamedTuple):
    """Each score's `z` within its band, and that band: 0 for the main one, above 0 if boosted, below 0 if masked."""

    z: Floats
    bands: Indices


def higher_is_better(scores: ArrayLike | None, score_type: ScoreType, n_candidates: int) -> Floats | None:
    """`scores` as similarities. A distance is negated, and the candidate of rank r = 1, 2, ... scores 1 / (60 + r)."""
    if score_type == "similarity":
        return None if scores is None else as_flat(scores, "scores")
    if score_type == "distance":
        if scores is None:
            raise InvalidInputError("score_type distance needs scores; to go by the candidates' order, use rank.")
        return frozen(-as_flat(scores, "scores"))
    if score_type != "rank":
        raise InvalidInputError(f"score_type must be similarity, distance or rank; got {score_type!r}.")
    if scores is not None:
        raise InvalidInputError("score_type rank goes by the candidates' order alone; leave scores out.")
    return frozen(1 / (_RANK_OFFSET + np.arange(1.0, n_candidates + 1)))


def order_notes(similarities: Floats, score_type: ScoreType) -> list[str]:
    """A note if the candidates come worst first, which is what a wrong `score_type` looks like."""
    if len(similarities) < _FEWEST_TO_SHOW_ORDER or not similarities[0] <= similarities[1] <= similarities[-1]:
        return []
    if similarities[0] == similarities[-1] or np.count_nonzero(similarities[1:] < similarities[:-1]):
        return []
    if score_type == "distance":
        return ["The scores fall, so the last candidate counts as the best. If higher is better, leave score_type out."]
    return [
        "The scores rise, so the last candidate counts as the best. If lower is better, set score_type to distance."
    ]


def standardise(scores: ArrayLike) -> Floats:
    """z_i = (score_i - mean) / deviation within the score's band (0 if those are equal), plus `BAND_STEP` a band."""
    z, bands = in_bands(as_flat(scores, "scores"))
    return z + BAND_STEP * bands


def log_quality_from_scores(scores: ArrayLike, diversity: float) -> Floats:
    """log q_i = z_i (1 - δ) / (2δ) for a diversity δ in (0, 1], with bands kept apart at every δ. Always finite."""
    if not 0 < diversity <= 1:
        raise InvalidInputError(
            f"diversity is {diversity:g}, but sampling with scores needs it above 0 and at most 1; "
            "re-ranking takes 0, for plain score order."
        )
    z, bands = in_bands(as_flat(scores, "scores"))
    sharpness = _sharpness(diversity)
    return z * sharpness + bands * (BAND_STEP * max(sharpness, 1.0))


def log_factors_of(scores: Floats | None, boosts: Floats | None, diversity: float) -> Floats | None:
    """`log_quality_from_scores`, with `boosts` added to z. None if there is neither."""
    if boosts is None:
        return None if scores is None else log_quality_from_scores(scores, diversity)
    factors = log_quality_from_scores(np.zeros(len(boosts)) if scores is None else scores, diversity)
    return factors + boosts.clip(-1e100, 1e100) * _sharpness(diversity)


def _sharpness(diversity: float) -> float:
    return (1 - diversity) / max(2 * diversity, 1e-100)


def in_bands(scores: Floats) -> Standardised:
    """Standardise `scores` (n,) from `as_flat`, in O(n) if they descend as search hits do, else O(n log n)."""
    z, bands = np.empty(len(scores)), np.empty(len(scores), np.int64)
    if not _standardise(scores, scores, z, bands):
        require_finite(scores, "scores")
        _standardise(scores, frozen(np.sort(scores)[::-1]), z, bands)
    return Standardised(z, bands)


@compiled
def _standardise(scores: Floats, ranked: Floats, z: Floats, bands: Indices) -> bool:
    """Fill `z` and `bands`, given the scores `ranked` best first. False if those are out of order or not finite."""
    n, in_order = len(scores), True
    following = ranked[1:]
    for i in range(n - 1):
        in_order &= following[i] <= ranked[i]
    if n == 0 or not (in_order and math.isfinite(ranked[0]) and math.isfinite(ranked[n - 1])):
        return n == 0

    ends = [n]  # Where each band ends in `ranked`. A band that was cut is looked at again, part by part.
    band = start = 0
    while band < len(ends):
        cut = start + _find_cliff(ranked[start : ends[band]])
        if cut > start:
            ends.insert(band, cut)
        else:
            band, start = band + 1, ends[band]

    moments = [_moments(ranked[ends[band - 1] if band else 0 : ends[band]]) for band in range(len(ends))]
    main = 0  # Boosts and masks move scores away from zero, and a mask may leave them all equal.
    for band in range(1, len(ends)):
        varies, main_varies = moments[band][3] > 0, moments[main][3] > 0
        if varies > main_varies or (varies == main_varies and moments[band][0] > moments[main][0]):
            main = band
    for band in range(len(ends)):
        unit, origin, mean, inverse_deviation = moments[band]
        ceiling = ranked[ends[band - 1] if band else 0]
        for i in range(n):
            z[i] = (scores[i] * unit - origin - mean) * inverse_deviation if scores[i] <= ceiling else z[i]
        for i in range(n):
            bands[i] = main - band if scores[i] <= ceiling else bands[i]
    return True


@lean
def _find_cliff(ranked: Floats) -> int:
    """The place of the first score below some cliff, or 0 if there is none.

    At most a quarter of the scores are boosted, so the next one is ordinary or masked. A run of scores is grown from it
    until a cliff or an end stops it on both sides. If it takes in everything, most scores may be masks, so the same is
    tried from nearer the top.
    """
    n = seed = len(ranked)
    while seed:
        seed //= 4
        if seed + 2 < n and ranked[seed] > _ODDS * ranked[seed + 1] > _ODDS**2 * abs(ranked[seed + 2]) > 0:
            continue  # Where each score dwarfs the next, as in 1e12, 1e6, 1, none of them is the ordinary one.
        first, last = _grow(ranked, seed)
        if first or last + 1 < n:
            return first or last + 1
    return 0


@lean
def _grow(ranked: Floats, seed: int) -> tuple[int, int]:
    """The first and last place of the shortest run around `seed` that has a cliff or an end on both sides."""
    n, first, last = len(ranked), seed, seed
    while True:
        run, stride = ranked[first : last + 1], (last - first) // 2 + 1
        within_reach = _CLIFF_TO_MASK * (run[0] - run[-1])
        up, down = max(first - stride, 0), min(last + stride, n - 1)
        if up < first and ranked[up] - run[0] <= within_reach:
            first = up
            continue
        if down > last and run[-1] - ranked[down] <= within_reach:
            last = down
            continue
        open_above = first > 0 and not _is_cliff(run, ranked[first - 1] - run[0], _CLIFF, _CLIFF)
        open_below = last + 1 < n and not _are_masks(run, ranked[last + 1 :])
        if open_above and not (open_below and run[-1] - ranked[last + 1] < ranked[first - 1] - run[0]):
            first -= 1
        elif open_below:
            last += 1
        else:
            return first, last


@lean
def _are_masks(run: Floats, below: Floats) -> bool:
    """Whether a cliff parts `run` from the scores `below`. A few close scores above a spread are just near-copies."""
    gap, spread = run[-1] - below[0], below[0] - below[-1]
    if spread * _CLIFF < gap:
        return _is_cliff(run, gap, _CLIFF if spread else _CLIFF_TO_MASK, _CLIFF)
    return _is_cliff(run, gap, math.inf, _CLIFF if len(below) > 1 and below[0] == below[1] else _CLIFF_TO_ANYTHING)


@lean
def _is_cliff(run: Floats, gap: float, widths: float, sizes: float) -> bool:
    """Whether `gap` is over so many `widths` of the `run` of scores, or so many `sizes` of its largest score."""
    width = run[0] - run[-1]
    if gap <= _CLIFF_TO_MASK * width:
        return False
    size = max(abs(run[0]), abs(run[-1]), width) or 1.0
    if gap > size * max(sizes, _ODDS ** (1 / len(run))):
        return True
    n_steps = 0
    for i in range(1, len(run)):
        n_steps += run[i] < run[i - 1]
    return n_steps > 0 and gap > width * max(widths, _ODDS ** (1 / n_steps))


@vectorised
def _moments(ranked: Floats) -> tuple[float, float, float, float]:
    """A power of two that brings the scores near 1; in that unit the first one, the mean less it, and 1 / deviation."""
    size = max(abs(ranked[0]), abs(ranked[-1]), 1e-300)
    unit = math.ldexp(1.0, -min(math.frexp(size)[1], 1000))
    origin, total, squares = ranked[0] * unit, 0.0, 0.0
    shifted = np.empty(len(ranked))  # Summed in one loop, the origin might be taken off last, and digits lost.
    for i in range(len(ranked)):
        shifted[i] = ranked[i] * unit - origin
    for i in range(len(ranked)):
        total += shifted[i]
    mean = total / len(ranked)
    for i in range(len(ranked)):
        squares += (shifted[i] - mean) * (shifted[i] - mean)
    return unit, origin, mean, math.sqrt(len(ranked) / squares) if squares else 0.0
