"""The `coverage` strategy: a hit for each intent behind the query, and no odd hits.

An item gains a merit, for being typical of some intent, and loses for its overlap with the list. The merits come from
the best 200 hits, in one of two ways.

- If the scores say which topics were asked for, twelve *witnesses* are picked whose mean lies near the query.
  A query with several intents lies between them, so each intent gets witnesses. Merit is likeness to the witnesses,
  above all to those whose neighbours score high as well.
- Otherwise, as with a web engine's ranks, a high score says little about the intent. Merit is having company among
  the best hits, since a lone hit is probably off topic.

Distances are in units of the hits' mean distance, and scores in deviations, so neither scale matters.
docs/mathematics.md has the formulas, and docs/benchmarks.md what the weights were tuned on.
"""

import math

import numpy as np

from dppserve.kernels.entries import dot
from dppserve.linalg.dots import first_highest
from dppserve.reranking.hits import Hits, find_column, times
from dppserve.reranking.state import Ledger, Pairs, Record
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import compiled, inlined_strictly, lean_vectorised, vectorised

N_READ, N_WITNESSES, N_WITH_COMPANY, N_COMPANIONS = 200, 12, 100, 40

# Within this distance an item is a near-copy: it is held back, and within half of it, it is no company.
_NEAR = 0.2
# So few hits cannot show that their scores are to be doubted. The fewer they are, the less merit and overlap count.
_SHORT = 40
# What a hit loses for being below those that were weighed: more than all else together, so they come first.
_UNREAD = 200.0


@inlined_strictly
def overlap(run: Record, card: Record) -> float:
    """What an item loses for its similarities to the list, from its card's tally. It only grows as the tally does."""
    distance = (1 - card.nearest) * run.distance_scale
    if run.mean_weight:
        loss = card.total * (run.mean_weight / (run.n_recent + 4))
    else:
        loss = 14.5 * math.sqrt(math.sqrt(card.total))
    return loss - math.log(max(distance, 1e-3) / _NEAR) if distance < _NEAR else loss


@compiled
def weigh(pairs: Pairs, ledger: Ledger, hits: Hits, relevance: Floats, boosts: Floats, bases: Floats) -> None:
    """Set the run's weights, and in `bases` the part of each candidate's gain that does not depend on the list."""
    run, z = pairs.run, np.empty(len(hits.items))
    for rank in range(len(z)):
        z[rank] = relevance[hits.items[rank]]
    mean, deviation = _moments(z)
    for rank in range(len(z)):
        z[rank] = (z[rank] - mean) / deviation
    merits = _merits(pairs, hits, z)

    shift, stretch = _moments(z[: len(merits)])  # Scores count in deviations of the hits that have a merit.
    mean, scale, usual = mean + shift * deviation, 1 / (deviation * stretch), _moments(merits)[0]
    lowest = relevance[hits.items[len(merits) - 1]] if len(merits) else -np.inf
    for item in range(len(bases)):
        is_main, boost = ledger.bands[item] == 0, boosts[item] if len(boosts) else 0.0
        own = (relevance[item] - mean) * scale if is_main else relevance[item]
        is_unread = is_main and relevance[item] < lowest and boost <= 0
        bases[item] = (1 - run.diversity) * (own + boost) - run.diversity * _UNREAD * is_unread
    for rank in range(len(merits)):
        bases[hits.items[rank]] += run.diversity * (merits[rank] - usual)


@vectorised
def _merits(pairs: Pairs, hits: Hits, z: Floats) -> Floats:
    """The merits of the first so many hits, given their standardised relevance `z`. Sets the run's weights."""
    run, n, sums = pairs.run, max(len(z), 1), np.empty((2, len(z)))
    skew, depth, to_all, echoes = 0.0, max(n / N_READ, 0.1), sums[0], sums[1]
    for rank in range(len(z)):
        to_all[rank], echoes[rank], skew = 1 / n, z[rank], skew + z[rank] ** 3 / n
    times(pairs, hits, sums)
    mean_similarity, deviation = _moments(to_all)
    run.distance_scale = scale = 1 / max(1 - mean_similarity, 1e-4)

    # Hits that were fetched by their scores crowd at the low end. Among other hits, cosines just favour the typical.
    favour_the_typical = skew < 0.1 and dot(z, to_all) > 0.5 * n * deviation
    if n < 3 or dot(z, z) < 1e-9 or (n > _SHORT and favour_the_typical):
        return _company(pairs, hits)
    witnesses = _witnesses(pairs, hits, z, echoes)
    slopes, explained = _fit_scores(hits, witnesses, z, scale)
    if n > _SHORT and explained < 0.25 and skew < 1.2:  # The scores ignore the vectors, and no hit stands far out.
        return _company(pairs, hits)

    # Near 1 for cosines. Near 0 for scores that the vectors explain badly, or that are very skewed, as BM25's are.
    trust = 1 / (1 + math.exp(4.3 - 13.3 * explained + 1.2 * min(max(skew, -1.0), 4.0) + 0.6 * math.log(depth)))
    own_support = 0.74 * (depth / 10) ** (1 - trust)  # A witness whose score is doubted needs the support of others.
    merits = np.zeros(n)
    for count, witness in enumerate(witnesses):
        weight, own = math.exp(1.4 * slopes[count] - 0.33 * z[witness] - 0.4 * math.log(count + 1)), merits[witness]
        similarities = hits.table[witness]
        for rank in range(n):
            merits[rank] += weight / (1 + 0.75 * max((1 - similarities[rank]) * scale - 0.28, 0.0) ** 2) ** 16
        merits[witness] = own + weight * own_support

    # Cosines favour hits that are like everything, while other scores let in hits that are like nothing.
    strength, typicality, cliffs = min(n / _SHORT, 1.0), (10.2 - 13.4 * trust) * scale, 0.0
    for rank in range(n):
        cliffs += max(z[max(rank - 1, 0)] - z[rank] - 1, 0.0)  # Hits that stand far above the rest are believed.
        merits[rank] = strength * (1.7 * math.log(merits[rank]) + typicality * to_all[rank] - 8 * cliffs)
    run.mean_weight = strength * 22
    return merits


@vectorised
def _witnesses(pairs: Pairs, hits: Hits, z: Floats, echoes: Floats) -> Indices:
    """Each is the new hit that brings the witnesses' mean nearest to the query (kernel herding).

    That takes the `spread` of the hits' cosines with the query. It is large if like hits have like scores, which shows
    in the `echoes`: for each hit, the sum of all scores, weighted by similarity to it.
    """
    n, scale = len(z), pairs.run.distance_scale
    alignment = max(dot(z, echoes) * scale / n, 1e-6)  # About 1 for scores that ignore the vectors.
    discord = max((_moments(echoes)[1] * scale / alignment) ** 2 - 1, 0.0) + 1e-3  # Least if the echoes follow z.
    spread = min(max(0.033 * scale * math.sqrt(alignment / math.sqrt(discord)), 0.07), 0.4)

    witnesses, totals, worths = np.empty(min(n, N_WITNESSES), np.int64), np.zeros(n), np.empty(n)
    for count in range(len(witnesses)):
        pull = (count + 1) * spread / scale
        for rank in range(n):
            worths[rank] = pull * z[rank] - totals[rank]
        witness = first_highest(worths)
        if not hits.is_known[witness]:
            for rank in range(n):
                worths[rank] = -np.inf if hits.is_known[rank] | (rank == witness) else worths[rank]
            find_column(pairs, hits, witness, first_highest(worths))
        witnesses[count], totals[witness], similarities = witness, np.inf, hits.table[witness]
        for rank in range(n):
            totals[rank] += similarities[rank]
    return witnesses


@vectorised
def _fit_scores(hits: Hits, witnesses: Indices, z: Floats, scale: float) -> tuple[Floats, float]:
    """Ridge regression of z on the similarities to the witnesses: the slopes, and the share of variance explained."""
    m, n = len(witnesses), len(z)
    centred, normal, slopes = np.empty((m, n)), np.empty((m, m)), np.empty(m)
    for row in range(m):
        column, similarities, total = centred[row], hits.table[witnesses[row]], 0.0
        for rank in range(n):
            total += similarities[rank]
        for rank in range(n):
            column[rank] = (similarities[rank] - total / n) * scale
        for other in range(row + 1):
            normal[row, other] = normal[other, row] = dot(column, centred[other]) + (other == row)
        slopes[row] = dot(column, z)
    for pivot in range(m):  # Gauss-Jordan elimination. The ridge keeps every pivot at 1 or more.
        for row in range(m):
            factor = normal[row, pivot] / normal[pivot, pivot] if row != pivot else 0.0
            slopes[row] -= factor * slopes[pivot]
            for other in range(pivot + 1, m):
                normal[row, other] -= factor * normal[pivot, other]
    explained = 0.0
    for row in range(m):
        slopes[row] /= normal[row, row]
        explained += slopes[row] * dot(centred[row], z) / n
    return slopes, explained


@vectorised
def _company(pairs: Pairs, hits: Hits) -> Floats:
    """Each of the best 100 hits gains by its two highest similarities to the best 40."""
    n, scale = min(len(hits.items), N_WITH_COMPANY), pairs.run.distance_scale
    highest, second = np.zeros(n), np.zeros(n)
    for companion in range(min(n, N_COMPANIONS)):
        find_column(pairs, hits, companion, min(companion + 1, n - 1))
        for rank in range(n):
            distance = (1 - hits.table[companion, rank]) * scale
            company = max(1 - distance / 2, 0.0) if distance >= _NEAR / 2 and rank != companion else 0.0
            highest[rank], second[rank] = max(highest[rank], company), max(second[rank], min(highest[rank], company))
    for rank in range(n):
        highest[rank] = 12.3 * (highest[rank] + second[rank])
    return highest


@lean_vectorised
def _moments(values: Floats) -> tuple[float, float]:
    """The mean and the deviation, or 1 for a deviation that is only rounding."""
    total = squares = 0.0
    for k in range(len(values)):
        total += values[k]
    mean = total / max(len(values), 1)
    for k in range(len(values)):
        squares += (values[k] - mean) * (values[k] - mean)
    deviation = math.sqrt(squares / max(len(values), 1))
    return mean, deviation if deviation > 1e-6 else 1.0
