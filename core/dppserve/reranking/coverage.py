"""The `coverage` strategy: a hit for each intent behind the query, and no odd hits.

It first reads the best 200 hits, to see what their scores can be trusted for.

- If the scores follow the vectors, as when the hits were fetched by cosine, each group of hits is an intent. Hits
  between groups score well by being half like everything, so an item loses for its mean similarity to all hits. It also
  loses for its mean similarity to the list, which moves the list from group to group. Both count only as far as there
  are signs of a second intent. Further down, an item loses for being like nothing in the list: by then the intents have
  been found, and a stranger is probably off topic.
- Otherwise a high score says little about the intent, and a lone hit is probably off topic. An item gains for having
  company among the best hits, and loses for the 4-norm of its similarities to the list, in which close ones dominate.

Distances are scaled to a mean of 1/2, and scores to a spread that does not depend on how many were fetched. The weights
were tuned on Banking77 and half of AMBIENT. docs/reranking.md has the formula, and docs/benchmarks.md the results.
"""

import math

import numpy as np

from dppserve.kernels.entries import LINEAR
from dppserve.reranking.pairs import LONGEST, SHORTEST, by_kernel, card_of, native_dot, rescaled, roughly_alike
from dppserve.reranking.state import EXCLUDED, ZERO, Ledger, Pairs, Record
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import compiled, inlined_strictly, lean, lean_vectorised, vectorised

N_READ, N_WITH_COMPANY, N_COMPANIONS = 200, 100, 40

_LEAST_AGREEMENT, _MOST_SURPRISE = 0.3, 1.8
_HUB_WEIGHT, _MEAN_WEIGHT, _MEAN_DAMPING, _STRANGER_WEIGHT = 3.6, 14.0, 4.0, 0.4
# From this similarity on an item is no stranger to the list; from this length on, strangers lose the most.
_AKIN, _SETTLED = 0.85, 10
_COMPANY_WEIGHT, _NORM_WEIGHT = 22.0, 13.0
# Within this scaled distance an item is a near-copy: it is held back, and from half of it on it is no company.
_NEAR = 0.1
# What a hit loses for being below those that were read: more than all else together, so they come first.
_UNREAD = 60.0

# Retrieval scores fall about as -log(rank + 5). These are the mean and deviation of that curve's first n points, when
# all 200 have mean 0 and deviation 1.
_CURVE = -np.log(np.arange(N_READ) + 5.0)
_CURVE = (_CURVE - _CURVE.mean()) / _CURVE.std()
_MEANS = np.array([_CURVE[: max(n, 1)].mean() for n in range(N_READ + 1)])
_DEVIATIONS = np.array([_CURVE[: max(n, 2)].std() for n in range(N_READ + 1)])


@inlined_strictly
def overlap(run: Record, card: Record) -> float:
    """What an item loses for its similarities to the list, from its card's tally. It only grows as the tally does."""
    distance = (1 - card.nearest) * run.distance_scale if card.total else 1.0
    if run.norm_weight:
        loss = run.norm_weight * math.sqrt(math.sqrt(card.fourth_powers))
    else:
        loss = run.mean_weight * card.total / (run.n_recent + _MEAN_DAMPING)
    return loss - math.log(max(distance, 1e-6) / _NEAR) if distance < _NEAR else loss


@inlined_strictly
def strangeness(run: Record, card: Record) -> float:
    """What an item loses for being like nothing in the list. Its card's tally must be up to date."""
    shortfall = max(_AKIN - rescaled(card.nearest, run.distance_scale), 0.0)
    return float(run.stranger_weight * min(run.n_recent, _SETTLED) * shortfall)


@compiled
def weigh(pairs: Pairs, ledger: Ledger, relevance: Floats, boosts: Floats, bases: Floats) -> None:
    """Set the run's weights, and in `bases` the part of each candidate's gain that does not depend on the list."""
    run, hits = pairs.run, _best_hits(pairs, ledger, relevance)
    n = len(hits)
    z = np.empty(n)
    for rank in range(n):
        z[rank] = relevance[hits[rank]]
    merits = _merits(pairs, hits, z)
    mean, deviation = _mean_and_deviation(z)
    stretch = _DEVIATIONS[n] / deviation if deviation > 1e-12 else 1.0
    usual, lowest = _mean_and_deviation(merits)[0], z[len(merits) - 1] if n else -np.inf
    for item in range(len(bases)):
        is_main, boost = ledger.bands[item] == 0, boosts[item] if len(boosts) else 0.0
        own = (relevance[item] - mean) * stretch + _MEANS[n] if is_main else relevance[item]
        is_unread = is_main and relevance[item] < lowest and boost <= 0
        bases[item] = (1 - run.diversity) * (own + boost) - run.diversity * _UNREAD * is_unread
    for rank in range(len(merits)):
        bases[hits[rank]] += run.diversity * (merits[rank] - usual)


@compiled
def _best_hits(pairs: Pairs, ledger: Ledger, relevance: Floats) -> Indices:
    """Up to 200 candidates, best first, but none that is excluded, boosted, masked or without a vector."""
    hits, n = np.empty(N_READ + 1, np.int64), 0
    for item in range(len(relevance)):
        if n == N_READ and relevance[item] <= relevance[hits[n - 1]]:
            continue
        if ledger.states[item] == EXCLUDED or ledger.bands[item] or pairs.rows[item] < 0:
            continue
        if relevance[item] < -1e3 or card_of(pairs, item).length == 0:
            continue
        rank = n
        while rank and relevance[hits[rank - 1]] < relevance[item]:
            hits[rank] = hits[rank - 1]
            rank -= 1
        hits[rank], n = item, min(n + 1, N_READ)
    return hits[:n]


@compiled
def _merits(pairs: Pairs, hits: Indices, z: Floats) -> Floats:
    """What each of the first so many hits gains whatever the list, given relevance `z`. Sets the run's weights."""
    run, n = pairs.run, len(hits)
    to_all = _mean_similarities(pairs, hits, n)
    run.distance_scale = 0.5 / max(1 - _mean_and_deviation(to_all)[0], 1e-4)

    # Hits that were fetched by these scores crowd at the low end, and the best of them resemble each other.
    agreement = _correlation(z, _mean_similarities(pairs, hits, max(4, n // 6))) if n > 5 and _skew(z) > 0 else 0.0
    if agreement > _LEAST_AGREEMENT:
        strength, depth = _second_intent(pairs, hits, z, agreement), n / N_READ
        run.mean_weight = _MEAN_WEIGHT * strength * math.sqrt(depth)
        run.stranger_weight = _STRANGER_WEIGHT * depth
        for rank in range(n):
            to_all[rank] *= -_HUB_WEIGHT * strength * depth * run.distance_scale
        return to_all

    run.norm_weight = _NORM_WEIGHT
    merits, runners_up = np.zeros(min(n, N_WITH_COMPANY)), np.zeros(N_WITH_COMPANY)
    _find_company(pairs, hits, merits, runners_up)
    for rank in range(len(merits)):
        merits[rank] = _COMPANY_WEIGHT * (merits[rank] + runners_up[rank]) / 2
    return merits


@inlined_strictly
def _find_company(pairs: Pairs, hits: Indices, highest: Floats, second: Floats) -> None:
    """Find the `highest` and `second` highest similarity of each of the first so many hits to one of the best 40."""
    scale = pairs.run.distance_scale
    for rank in range(len(highest)):
        card = pairs.cards[pairs.card_numbers[hits[rank]]]
        for better in range(min(rank, N_COMPANIONS)):
            company = rescaled(roughly_alike(pairs, card, pairs.cards[pairs.card_numbers[hits[better]]]), scale)
            company *= company <= 1 - _NEAR / 2
            for own in (rank, better if rank < N_COMPANIONS else -1):
                if own >= 0:
                    highest[own], second[own] = max(highest[own], company), max(second[own], min(highest[own], company))


@compiled
def _second_intent(pairs: Pairs, hits: Indices, z: Floats, agreement: float) -> float:
    """The signs of one, from 0 to 1.8: some hits score above what their likeness to the best hit predicts.

    Noisy scores show such surprises too, so they count only if the surprising hits are like each other, or if the
    scores are in good `agreement` with the vectors anyway.
    """
    to_best, others = _mean_similarities(pairs, hits, ZERO + 1)[1:], hits[1:].copy()
    surprises, count, total = z[1:].copy(), max(2, len(hits) // 20), 0.0
    _standardise(to_best)
    _regress(surprises, to_best)
    for rank in range(count):  # The most surprising hits move to the front.
        top, highest = rank, surprises[rank]
        for other in range(rank, len(others)):
            if surprises[other] > highest:
                top, highest = other, surprises[other]
        others[rank], others[top] = others[top], others[rank]
        surprises[rank], surprises[top] = surprises[top], surprises[rank]
        to_best[rank], to_best[top] = to_best[top], to_best[rank]
        total += surprises[rank]
    to_surprising = _mean_similarities(pairs, others, count)
    _regress(to_surprising, to_best)
    coherence = _correlation(surprises, to_surprising) * _mean_and_deviation(surprises)[1]
    needed = 0.7 * len(hits) / N_READ - 0.25  # Few hits can show little of either.
    return min(max(total / count, 0.15), _MOST_SURPRISE) * min(max(4 * (coherence + agreement - needed), 0.1), 1.0)


@lean
def _standardise(values: Floats) -> None:
    mean, deviation = _mean_and_deviation(values)
    scale = 1 / deviation if deviation > 1e-6 else 0.0
    for k in range(len(values)):
        values[k] = (values[k] - mean) * scale


@lean
def _regress(values: Floats, predictor: Floats) -> None:
    """Standardise the values, and take off what the standardised `predictor` explains."""
    _standardise(values)
    slope = _correlation(values, predictor)
    for k in range(len(values)):
        values[k] -= slope * predictor[k]


@inlined_strictly
def _skew(values: Floats) -> float:
    """A little less than it, so that evenly spaced values count as having none."""
    (mean, deviation), total = _mean_and_deviation(values), 0.0
    for value in values:
        total += (value - mean) ** 3
    return total / (len(values) * max(deviation, 1e-12) ** 3) - 1e-6


@compiled
def _mean_similarities(pairs: Pairs, hits: Indices, count: int) -> Floats:
    """Each hit's mean similarity to the first `count` hits, itself aside. A dot product takes O(n), others O(n²)."""
    n, is_dot = len(hits), pairs.kind <= LINEAR
    sums, rows, scales = np.zeros(n), np.empty(n, np.int64), np.empty(n)
    for rank in range(n):
        card = pairs.cards[pairs.card_numbers[hits[rank]]]
        rows[rank], scales[rank] = card.row, card.rough_scale or 1 / card.length
        is_dot &= SHORTEST < scales[rank] < LONGEST
    if is_dot and len(pairs.single):
        _sum_cosines(pairs.single, rows, scales, count, sums)
    elif is_dot:
        _sum_cosines(pairs.double, rows, scales, count, sums)
    for rank in range(0 if is_dot else n):
        card = pairs.cards[pairs.card_numbers[hits[rank]]]
        for better in range(min(rank, count)):
            similarity = by_kernel(pairs, card, pairs.cards[pairs.card_numbers[hits[better]]])
            sums[rank] += similarity
            sums[better] += similarity * (rank < count)
    if len(pairs.blends):
        _blend_sums(pairs, hits, count, sums)
    for rank in range(n):
        sums[rank] /= max(count - (rank < count), 1)
    return sums


@vectorised
def _sum_cosines(data: Floats, rows: Indices, scales: Floats, count: int, sums: Floats) -> None:
    total = np.zeros(data.shape[1], data.dtype)
    for rank in range(count):
        x, scale = data[rows[rank]], data.dtype.type(scales[rank])
        for k in range(len(total)):
            total[k] += x[k] * scale
    for rank in range(len(rows)):
        sums[rank] = native_dot(data[rows[rank]], total) * scales[rank] - (rank < count)


@compiled
def _blend_sums(pairs: Pairs, hits: Indices, count: int, sums: Floats) -> None:
    """Blend sums of the labels' cosines into sums of the kernel."""
    totals, kernel_weight = np.zeros(len(pairs.holders)), 1.0
    for rule in pairs.blends:
        kernel_weight -= rule.weight
    for rank in range(len(hits)):
        sums[rank] *= kernel_weight
    for blend in range(len(pairs.blends)):
        offsets = pairs.offsets[blend]
        for item in hits[:count]:
            codes = pairs.codes[offsets[item] : offsets[item + 1]]
            for code in codes:
                totals[code] += 1 / math.sqrt(len(codes))
        for rank in range(len(hits)):
            codes = pairs.codes[offsets[hits[rank]] : offsets[hits[rank] + 1]]
            for code in codes:
                cosines = totals[code] / math.sqrt(len(codes)) - (rank < count) / len(codes)
                sums[rank] += pairs.blends[blend].weight * cosines


@lean_vectorised
def _mean_and_deviation(values: Floats) -> tuple[float, float]:
    total = squares = 0.0
    for k in range(len(values)):
        total += values[k]
    mean = total / max(len(values), 1)
    for k in range(len(values)):
        squares += (values[k] - mean) * (values[k] - mean)
    return mean, math.sqrt(squares / max(len(values), 1))


@lean_vectorised
def _correlation(a: Floats, b: Floats) -> float:
    """0 if either hardly varies."""
    (mean_a, deviation_a), (mean_b, deviation_b), total = _mean_and_deviation(a), _mean_and_deviation(b), 0.0
    for k in range(len(a)):
        total += (a[k] - mean_a) * (b[k] - mean_b)
    return total / (len(a) * deviation_a * deviation_b) if deviation_a > 1e-12 and deviation_b > 1e-6 else 0.0
