"""Re-ranking straight from its definition, with a determinant for every item at every place."""

import math
from itertools import combinations_with_replacement

import numpy as np


def z_scores(scores):
    """(z, bands), where any score beyond ±1000 is a boost or a mask."""
    scores = np.asarray(scores, float)
    bands, z = np.sign(scores) * (np.abs(scores) > 1000), np.zeros(len(scores))
    for band in np.unique(bands):
        own = scores[bands == band]
        z[bands == band] = (own - own.mean()) / own.std() if np.ptp(own) else 0
    return z, bands


def similarity_matrix(features, kind, bandwidth=1.0, degree=2):
    x = np.asarray(features, float)
    if kind in ("cosine", "linear"):
        lengths = np.linalg.norm(x, axis=1, keepdims=True)
        x = x / np.where(lengths > 0, lengths, 1) if kind == "cosine" else x
        return x @ x.T
    if kind == "polynomial":
        powers = (c for d in range(degree + 1) for c in combinations_with_replacement(range(x.shape[1]), d))
        monomials = np.array([x[:, list(columns)].prod(axis=1) for columns in powers]).T
        return monomials @ monomials.T
    if kind == "jaccard":
        unions = np.maximum(x[:, None], x).sum(axis=2)
        return np.minimum(x[:, None], x).sum(axis=2) / np.where(unions > 0, unions, 1)
    r = np.linalg.norm(x[:, None] - x, ord=1 if kind == "laplacian" else 2, axis=2) / bandwidth
    return {
        "gaussian": np.exp(-(r**2) / 2),
        "laplacian": np.exp(-r),
        "matern32": (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
        "matern52": (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    }[kind]


def greedy(
    S, scores, size, diversity, quality=None, include=(), exclude=(), shown=(), window=None, caps=(), missing=()
):
    """(items, novelties). `caps` holds (each item's set of values, max, window); items past `scores` have none."""
    n = len(scores)
    z, bands = z_scores(scores)
    with np.errstate(divide="ignore"):
        relevance = z + (0 if quality is None else 2 * np.log(quality[:n]))
    given = [*shown, *[pin for pin in include if pin not in shown][:size]]
    sequence, novelties, round_start = [], [], 0

    def novelty(item, members):
        both = [*members, item]
        return np.linalg.det(S[np.ix_(both, both)]) / np.linalg.det(S[np.ix_(members, members)])

    def waits(item, members):
        return S[item, item] == 0 or novelty(item, members) < 1e-5 * S[item, item]

    def current_members():
        members = []
        for item in sequence[round_start if window is None else max(round_start, len(sequence) - window) :]:
            if item >= 0 and item not in missing and not waits(item, members):
                members.append(item)
        return members

    def fits(item):
        for values, most, span in caps:
            counted = sequence[len(shown) if span is None else max(0, len(sequence) - span + 1) :]
            if any(sum(other >= 0 and value in values[other] for other in counted) >= most for value in values[item]):
                return False
        return True

    def gain(item, members):
        fit = max((1 - diversity) * relevance[item], -4000) if diversity < 1 else 0
        return fit + (diversity * math.log(novelty(item, members)) if diversity else 0)

    def is_copy(item):
        recent = sequence[0 if window is None else max(0, len(sequence) - window) :]
        alike = (S[item, j] > math.sqrt((1 - 1e-5) * S[item, item] * S[j, j]) for j in recent if j >= 0)
        return bool(diversity) and any(alike)

    def standing(item):
        return 2 * min(bands[item], 0) - is_copy(item)

    def merit(item):
        return scores[item], -item

    def missing_due(allowed, pool):
        best = max((i for i in allowed if i in missing), key=merit, default=None)
        if best is None or not pool or standing(best) > standing(pool[0]):
            return best
        passed = {i for i in sequence if 0 <= i < n and i not in include and bands[i] >= bands[best]}
        n_passed = sum(merit(i) < merit(best) for i in passed) if diversity else 0
        return best if sum(merit(i) > merit(best) for i in allowed) <= n_passed else None

    while len(sequence) < len(shown) + size:
        members = current_members()
        allowed = [i for i in range(n) if i not in (*exclude, *include, *sequence) and fits(i)]
        item = given[len(sequence)] if len(sequence) < len(given) else None
        if item is None and not allowed:
            break
        pool = [i for i in allowed if i not in missing and (S[i, i] > 0 or not diversity)]
        top = max(map(standing, pool), default=0)
        pool = [i for i in pool if standing(i) == top]
        item = missing_due(allowed, pool) if item is None else item
        competing = item is None or (item < n and item not in sequence)
        rivals = pool if competing else [i for i in range(len(S)) if i not in missing]
        if diversity and item != -1 and all(waits(i, members) for i in [*rivals, *([] if item is None else [item])]):
            round_start, members = len(sequence), []
        if item is None:
            gains = {i: gain(i, members) for i in pool if not (diversity and waits(i, members))}
            band = {i: 0 if is_copy(i) else bands[i] for i in gains}
            gains = {i: gains[i] for i in gains if band[i] == max(band.values())}
            item = max([i for i in gains if gains[i] >= max(gains.values()) - 1e-10] or allowed, key=merit)
        sequence.append(item)
        novelties.append(novelty(item, members))
    return sequence[len(shown) :], novelties[len(shown) :]
