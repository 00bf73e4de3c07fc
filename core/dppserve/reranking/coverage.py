"""The `coverage` strategy: a hit for each intent behind the query, and no odd hits.

An item gains a merit, for being typical of some intent, and loses for its overlap with the list. The merits come from
the best 200 hits, in one of two ways.

- If the scores say which topics were asked for, ten *witnesses* are picked whose mean is as like the query as can be.
  A query with several intents lies between them, so each intent gets witnesses. Merit is likeness to a witness.
- Otherwise, as with a web engine's ranks, a high score says little about the intent. Merit is having company among
  the best hits, since a lone hit is probably off topic.

Distances are in units of the hits' mean distance, and scores in deviations, so neither scale matters.
docs/reranking.md has the formulas, and docs/benchmarks.md what the weights were tuned on.
"""

import math

import numpy as np

from dppserve.kernels.entries import dot
from dppserve.reranking.hits import Hits, find_column, times
from dppserve.reranking.state import Ledger, Pairs, Record
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import compiled, inlined_strictly, lean_vectorised, vectorised

N_READ, N_WITNESSES, N_WITH_COMPANY, N_COMPANIONS = 200, 10, 100, 40

# Within this distance an item is a near-copy: it is held back, and within half of it, it is no company.
_NEAR = 0.2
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
    run, n, to_all = pairs.run, max(len(z), 1), np.empty(len(z))
    skew, depth = 0.0, n / N_READ
    for rank in range(len(z)):
        to_all[rank], skew = 1 / n, skew + z[rank] ** 3 / n
    times(pairs, hits, to_all)
    mean_similarity, deviation = _moments(to_all)
    mean_distance = max(1 - mean_similarity, 1e-4)
    run.distance_scale = 1 / mean_distance

    alignment, roughness, misfit = _fit_scores(pairs, hits, z)
    name_topics = alignment > 1.7 or skew > 1.2  # Like hits have like scores, or a few hits stand far out.
    # Hits that were fetched by their scores crowd at the low end. Among other hits, cosines just favour the typical.
    favour_the_typical = skew < 0.1 and dot(z, to_all) > 0.5 * n * deviation
    is_short = n <= N_COMPANIONS  # So few hits cannot show that their scores are to be doubted.
    if n < 3 or not alignment or (not is_short and (favour_the_typical or not name_topics)):
        return _company(pairs, hits)

    # Scores are not cosines if the vectors fit them badly, above all if they are very skewed, as BM25's are.
    are_cosines = math.log(misfit + 1e-9) + 0.7 * (min(skew, 3.0) - 1.4) < 0.25 + 0.7 * math.log(depth)
    # The deviation of the hits' cosines with the query. The query has length 1, and the fit shows its length in z.
    spread = 0.097 * (roughness * mean_distance / (60 * math.sqrt(depth))) ** (-2 / 3) if are_cosines else 0.1
    spread = min(max(spread, 0.04), 0.4)
    merits, unit = _likeness_to_witnesses(pairs, hits, z, spread, are_cosines), 4.8 * spread
    hub_weight = 3.7 * depth**2 * run.distance_scale if are_cosines else 0.0  # Cosines favour what is like everything.
    for rank in range(len(z)):
        merits[rank] = (math.log(merits[rank] + 0.003) - hub_weight * to_all[rank]) / unit
    run.mean_weight = (18.6 if are_cosines else 9.4) / unit
    return merits


@vectorised
def _fit_scores(pairs: Pairs, hits: Hits, z: Floats) -> tuple[float, float, float]:
    """Three steps of conjugate gradients towards weights a with (C + 0.05) a = z, for the centred similarities C.

    Returns zᵀ C z / n, which is about 1 for scores that ignore the vectors; zᵀ a, the squared length of the query
    that would give these scores; and the mean square of what the fit leaves.
    """
    n, left, direction, image = len(z), z.copy(), z.copy(), np.empty(len(z))
    alignment, roughness, squares = 0.0, 0.0, dot(z, z)
    for step in range(3):
        if squares < 1e-9:
            break
        for rank in range(n):
            image[rank] = direction[rank] * pairs.run.distance_scale
        times(pairs, hits, image)
        mean = _moments(image)[0]
        for rank in range(n):
            image[rank] += 0.05 * direction[rank] - mean
        stride = squares / dot(direction, image)
        alignment, roughness = alignment if step else 1 / stride, roughness + stride * squares
        for rank in range(n):
            left[rank] -= stride * image[rank]
        before, squares = squares, dot(left, left)
        for rank in range(n):
            direction[rank] = left[rank] + squares / before * direction[rank]
    return alignment, roughness, squares / max(n, 1)


@vectorised
def _likeness_to_witnesses(pairs: Pairs, hits: Hits, z: Floats, spread: float, counts_self: bool) -> Floats:
    """Each witness is the hit that brings the witnesses' mean nearest to the query (kernel herding).

    Likeness fades fast beyond a distance of 0.4, and early witnesses count for more. Unless it `counts_self`, a witness
    needs the support of another, or a score that stands far out.
    """
    n, scale = len(z), pairs.run.distance_scale
    likeness, totals = np.zeros(n), np.zeros(n)
    for count in range(1, N_WITNESSES + 1):
        witness, top = 0, -np.inf
        for rank in range(n):
            if count * spread * z[rank] - scale * totals[rank] > top:
                witness, top = rank, count * spread * z[rank] - scale * totals[rank]
        find_column(pairs, hits, witness)
        similarities, weight, own = hits.table[witness], count**-0.4, likeness[witness]
        for rank in range(n):
            totals[rank] += similarities[rank]
            likeness[rank] += weight * max(1 - 0.28 * max((1 - similarities[rank]) * scale, 0.4), 0.0) ** 16
        likeness[witness] = likeness[witness] if counts_self or z[witness] > 3 else own
    return likeness


@vectorised
def _company(pairs: Pairs, hits: Hits) -> Floats:
    """Each of the best 100 hits gains by its two highest similarities to the best 40."""
    n, scale = min(len(hits.items), N_WITH_COMPANY), pairs.run.distance_scale
    highest, second = np.zeros(n), np.zeros(n)
    for companion in range(min(n, N_COMPANIONS)):
        find_column(pairs, hits, companion)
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
