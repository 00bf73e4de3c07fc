"""The `coverage` strategy: a hit for each intent behind the query, and no odd hits.

It first reads the best 200 hits, to see what their scores can be trusted for.

- If the scores follow the vectors, and those lie in tight groups, each group is an intent. Hits between the groups
  score well by being half like everything, so an item loses for its mean similarity to all hits. It also loses for its
  mean similarity to the list, which moves the list from group to group. Where one group explains the scores, both count
  for less.
- Otherwise a high score says little about the intent, and a lone hit is probably off topic. An item gains for having
  company among the best hits, and loses for the 4-norm of its similarities to the list, in which close ones dominate.

Distances are scaled to a mean of 1/2, and scores to a spread that does not depend on how many were fetched. The weights
were tuned on Banking77 and half of AMBIENT; docs/reranking.md has the formula and the results.
"""

import math

import numpy as np

from dppserve.kernels.entries import LINEAR
from dppserve.reranking.pairs import LONGEST, SHORTEST, by_kernel, card_of, native_dot, rescaled, roughly_alike
from dppserve.reranking.state import EXCLUDED, ZERO, Ledger, Pairs, Record
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, inlined_strictly, lean, vectorised

N_READ, N_WITH_COMPANY, N_COMPANIONS = 200, 100, 32

_LEAST_AGREEMENT, _LOOSEST_GROUPS = 0.3, 0.58
_HUB_WEIGHT, _MEAN_WEIGHT, _MEAN_DAMPING = 6.0, 17.5, 4.5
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
    """What an item loses for its similarities to the list, from its card's tally."""
    distance = (1 - card.nearest) * run.distance_scale
    loss = run.mean_weight * card.total / (run.n_recent + _MEAN_DAMPING)
    if run.norm_weight:
        loss += run.norm_weight * math.sqrt(math.sqrt(card.fourth_powers))
    return loss - math.log(max(distance, 1e-6) / _NEAR) if distance < _NEAR and card.total else loss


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

    n_head = min(n, N_COMPANIONS)
    closest = np.zeros((min(n, N_WITH_COMPANY), 2))
    head_distance = _find_company(pairs, hits, closest, ZERO, n_head) / max(n_head * (n_head - 1) / 2, 1)
    neighbour_distance = 0.0
    for rank in range(n_head):
        neighbour_distance += (1 - (closest[rank, 0] + closest[rank, 1]) / 2) / n_head
    are_grouped = n > 5 and neighbour_distance < _LOOSEST_GROUPS * head_distance

    if are_grouped and _correlation(z, _mean_similarities(pairs, hits, max(4, n // 6))) > _LEAST_AGREEMENT:
        explained = _correlation(z[1:], _mean_similarities(pairs, hits, ZERO + 1)[1:])
        strength, depth = min(max(4 * (1 - explained), 1 / 3), 1.0), n / N_READ
        run.mean_weight = _MEAN_WEIGHT * strength * depth ** (1 / 3)
        for rank in range(n):
            to_all[rank] *= -_HUB_WEIGHT * strength * depth * run.distance_scale
        return to_all

    run.norm_weight = _NORM_WEIGHT
    _find_company(pairs, hits, closest, n_head, len(closest))
    merits = np.empty(len(closest))
    for rank in range(len(closest)):
        merits[rank] = _COMPANY_WEIGHT * (closest[rank, 0] + closest[rank, 1]) / 2
    return merits


@lean
def _find_company(pairs: Pairs, hits: Indices, closest: Floats, start: int, stop: int) -> float:
    """Put in `closest` these hits' two highest similarities to the best 32, and return the total of all distances."""
    total, scale = 0.0, pairs.run.distance_scale
    for rank in range(start, stop):
        card = pairs.cards[pairs.card_numbers[hits[rank]]]
        for better in range(min(rank, N_COMPANIONS)):
            similarity = roughly_alike(pairs, card, pairs.cards[pairs.card_numbers[hits[better]]])
            total += (1 - similarity) * scale
            company = rescaled(similarity, scale) if (1 - similarity) * scale >= _NEAR / 2 else 0.0
            _keep_two_highest(closest[rank], company)
            if rank < N_COMPANIONS:
                _keep_two_highest(closest[better], company)
    return total


@inlined_strictly
def _keep_two_highest(two: Floats, value: float) -> None:
    two[0], two[1] = max(two[0], value), max(two[1], min(two[0], value))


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


@lean
def _mean_and_deviation(values: Floats) -> tuple[float, float]:
    total = squares = 0.0
    for value in values:
        total += value
    mean = total / max(len(values), 1)
    for value in values:
        squares += (value - mean) * (value - mean)
    return mean, math.sqrt(squares / max(len(values), 1))


@lean
def _correlation(a: Floats, b: Floats) -> float:
    """0 if either hardly varies."""
    (mean_a, deviation_a), (mean_b, deviation_b), total = _mean_and_deviation(a), _mean_and_deviation(b), 0.0
    for k in range(len(a)):
        total += (a[k] - mean_a) * (b[k] - mean_b)
    return total / (len(a) * deviation_a * deviation_b) if deviation_a > 1e-12 and deviation_b > 1e-6 else 0.0
