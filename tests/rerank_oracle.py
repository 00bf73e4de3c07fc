"""Re-ranking straight from its definition, with a determinant for every item at every place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement

import numpy as np
from scipy.linalg import norm
from scipy.special import expit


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


def unit_diagonal(S):
    lengths = np.sqrt(np.where(S.diagonal() > 0, S.diagonal(), 1))
    return S / lengths / lengths[:, None]


def blended(S, blend, missing=()):
    """S with the cosines of the items' sets of labels mixed into its correlations."""
    C = unit_diagonal(S) * (1 - sum(one.weight for one in blend))
    for one in blend:
        C += [[one.weight * len(a & b) / math.sqrt(len(a) * len(b) or 1) for b in one.labels] for a in one.labels]
    C[list(missing)] = C[:, list(missing)] = 0
    np.fill_diagonal(C, 1)
    return C * np.sqrt(np.outer(S.diagonal(), S.diagonal()))


def standardised(values, among):
    spread = among.std() if len(among) and among.std() > 1e-6 else 1
    return (values - (among.mean() if len(among) else 0)) / spread


def coverage_terms(S, relevance):
    """For hits with similarities S: (their mean distance, the merits of the first ones, the weight of mean overlap)."""
    n, z = len(S), standardised(relevance, relevance)
    if not n:
        return 1, np.zeros(0), 0
    unit = max(1 - S.mean(), 1e-4)
    distances, skew, depth, hubness = (1 - S) / unit, (z**3).mean(), max(n / 200, 0.1), S.mean(axis=1)
    centred = distances.mean(axis=0) - distances
    company = 12.3 * np.sort(np.where(distances < 0.1, 0, (1 - distances / 2).clip(0))[:100, :40])[:, -2:].sum(axis=1)
    if n < 3 or z @ z < 1e-9 or (n > 40 and skew < 0.1 and z @ standardised(hubness, hubness) > 0.5 * n):
        return unit, company, 0

    alignment = max(z @ centred @ z / n, 1e-6)
    discord = np.mean((z - centred @ z / alignment) ** 2) + 1e-3
    spread, witnesses = np.clip(0.033 / unit * alignment**0.5 / discord**0.25, 0.07, 0.4), []
    for count in range(1, min(n, 12) + 1):
        pulls = spread * z + distances[witnesses].sum(axis=0) / count
        pulls[witnesses] = -np.inf
        witnesses.append(pulls.argmax())
    X, m = centred[:, witnesses], len(witnesses)
    slopes = np.linalg.solve(X.T @ X + np.eye(m), X.T @ z)
    explained = z @ X @ slopes / n
    if n > 40 and explained < 0.25 and skew < 1.2:
        return unit, company, 0

    trust = expit(13.3 * explained - 1.2 * np.clip(skew, -1, 4) - 0.6 * math.log(depth) - 4.3)
    likeness = (1 + 0.75 * (distances[witnesses] - 0.28).clip(0) ** 2) ** -16
    likeness[range(m), witnesses] = 0.74 * (depth / 10) ** (1 - trust)
    weights, strength = np.arange(1, m + 1) ** -0.4 * np.exp(1.4 * slopes - 0.33 * z[witnesses]), min(n / 40, 1)
    cliffs = (-np.diff(z, prepend=z[0]) - 1).clip(0).cumsum()
    merits = 1.7 * np.log(weights @ likeness) + (10.2 - 13.4 * trust) * hubness / unit - 8 * cliffs
    return unit, strength * merits, strength * 22


@dataclass
class Oracle:
    """The controls of `rerank`, on the whole matrix S. Labels are one set an item; those past `scores` have none."""

    S: np.ndarray
    scores: Sequence
    size: int
    diversity: float
    quality: np.ndarray | None = None
    strategy: str = "dpp"
    boosts: np.ndarray | float = 0.0
    include: Sequence = ()
    slots: Sequence = ()
    exclude: Sequence = ()
    shown: Sequence = ()
    window: int | None = None
    max_similarity: float | None = None
    caps: Sequence = ()
    quotas: Sequence = ()
    missing: Sequence = ()

    def __post_init__(self):
        self.n, self.C = len(self.scores), unit_diagonal(self.S)
        self.sequence, self.round_start = [], 0
        self.reserved = {*self.include, *(slot.item for slot in self.slots)}
        z, self.bands = z_scores(self.scores)
        with np.errstate(divide="ignore"):
            logs = np.zeros(self.n) if self.quality is None else np.maximum(2 * np.log(self.quality[: self.n]), -1e150)
        δ, relevance = self.diversity, z + logs
        self.bases = (1 - δ) * (relevance + self.boosts)
        if self.strategy == "mmr":
            self.bases = (1 - δ) * (self.scores + (self.scores[self.bands == 0].std() or 1) * (logs + self.boosts))
            return
        if self.strategy == "coverage" and δ:
            self.weigh_coverage(relevance)
        self.bases = self.bases.clip(-2000, 2000)

    def weigh_coverage(self, relevance):
        hits = [i for i in np.argsort(-relevance, kind="stable") if i not in (*self.exclude, *self.missing)]
        hits = [i for i in [i for i in hits if self.bands[i] == 0 and relevance[i] > -1e3][:200] if self.S[i, i] > 0]
        self.unit, merits, self.mean_weight = coverage_terms(self.C[np.ix_(hits, hits)], relevance[hits])
        own = standardised(relevance, relevance[hits[: len(merits)]])
        is_main, lowest = self.bands == 0, relevance[hits[len(merits) - 1]] if hits else -np.inf
        terms = -200.0 * (is_main & (relevance < lowest) & (self.boosts <= 0))
        terms[hits[: len(merits)]] += merits - (merits.mean() if hits else 0)
        self.bases = (1 - self.diversity) * (np.where(is_main, own, relevance) + self.boosts) + self.diversity * terms

    def recent(self, start=0):
        start = start if self.window is None else max(start, len(self.sequence) - self.window)
        return [item for item in self.sequence[start:] if item >= 0 and item not in self.missing]

    def novelty(self, item, members):
        both = [*members, item]
        return np.linalg.det(self.S[np.ix_(both, both)]) / np.linalg.det(self.S[np.ix_(members, members)])

    def waits(self, item, members):
        return self.S[item, item] == 0 or self.novelty(item, members) < 1e-5 * self.S[item, item]

    def members(self):
        members = []
        for item in self.recent(self.round_start):
            members += [] if self.waits(item, members) else [item]
        return members

    def gain(self, item, members):
        similarities, δ = self.C[item, self.recent()], self.diversity
        if not δ:
            return self.bases[item]
        if self.strategy == "dpp":
            return self.bases[item] + δ * math.log(self.novelty(item, members))
        if self.strategy == "mmr":
            return self.bases[item] - δ * max(similarities, default=0)
        distances = (1 - similarities) / self.unit
        shares, nearness = (1 - distances / 2).clip(0), np.clip(min(distances, default=1), 1e-3, 0.2) / 0.2
        overlap = self.mean_weight * shares.sum() / (len(shares) + 4) if self.mean_weight else 14.5 * norm(shares, 4)
        return self.bases[item] - δ * (overlap - math.log(nearness))

    def is_copy(self, item):
        counts = self.diversity and self.strategy != "mmr"
        return bool(counts and (self.C[item, self.recent()] > math.sqrt(1 - 1e-5)).any())

    def standing(self, item):
        return 2 * min(self.bands[item], 0) - self.is_copy(item)

    def merit(self, item):
        return self.scores[item], -item

    def excess(self, item, place, placed):
        """By how much a soft cap is exceeded if the item joins those `placed` (place -> item); inf if it may not."""
        placed, worst = {where: other for where, other in placed.items() if other >= 0}, 0
        if not self.caps and self.max_similarity is None:
            return math.inf if item in placed.values() else 0
        limit = 1 if self.max_similarity is None else self.max_similarity
        others = [other for other in placed.values() if other not in self.missing and item not in self.missing]
        if item in placed.values() or (limit < 1 and any(self.C[item, other] > limit for other in others)):
            return math.inf
        for cap in self.caps:
            spans = [range(len(self.shown), 999)]
            if cap.window:
                spans = [range(start, start + cap.window) for start in range(place + 1 - cap.window, place + 1)]
            for value in cap.labels[item] if cap.value is None else cap.labels[item] & {cap.value}:
                holders = [where for where, other in placed.items() if value in cap.labels[other]]
                over = max(sum(where in span for where in holders) for span in spans) + 1 - cap.max
                worst = max(worst, math.inf if over > 0 and not cap.soft else over)
        return worst

    def can_meet(self, targets, placed, items, slack):
        """Whether some set of the items fills the quotas, tried one set after another. Caps must have no window."""
        free = [place for place in range(len(self.shown), len(self.shown) + self.size) if place not in placed]
        serving = [i for i in items if self.bands[i] >= 0 and any(q.value in q.labels[i] for q in self.quotas)]
        answer = [item for place, item in placed.items() if place >= len(self.shown)]
        for count in range(min(len(free), sum(targets)) + 1):
            for added in combinations(serving, count):
                counts = (sum(q.value in q.labels[i] for i in (*answer, *added)) for q in self.quotas)
                if all(count >= target for count, target in zip(counts, targets, strict=False)) and all(
                    self.excess(item, free[k], placed | dict(zip(free, added[:k], strict=False))) <= slack
                    for k, item in enumerate(added)
                ):
                    return True
        return False

    def allowed(self, ahead, is_free):
        place, placed = len(self.sequence), dict(enumerate(self.sequence)) | (ahead if is_free else {})
        items = [i for i in range(self.n) if i not in (*self.exclude, *self.reserved, *self.sequence)]
        excesses = {i: over for i in items if (over := self.excess(i, place, placed)) < math.inf}
        unmasked = [over for i, over in excesses.items() if self.bands[i] >= 0]
        slack = min(unmasked or excesses.values(), default=0) if is_free else 0
        allowed, targets = [i for i, over in excesses.items() if over <= slack], []
        if not self.quotas:
            return allowed
        for quota in self.quotas if is_free else ():
            targets.append(max(t for t in range(quota.min + 1) if self.can_meet([*targets, t], placed, items, slack)))
        return [i for i in allowed if self.can_meet(targets, placed | {place: i}, items, slack)] or allowed

    def missing_due(self, allowed, pool):
        best = max((i for i in allowed if i in self.missing), key=self.merit, default=None)
        if best is None or not pool or self.standing(best) > max(map(self.standing, pool)):
            return best
        passed = {i for i in self.sequence if 0 <= i < self.n and i not in self.reserved}
        passed = [i for i in passed if self.bands[i] >= self.bands[best] and self.merit(i) < self.merit(best)]
        n_better = sum(self.merit(i) > self.merit(best) for i in allowed)
        return best if n_better <= (len(passed) if self.diversity else 0) else None

    def given(self):
        """Place -> item, for all that is not chosen."""
        answer = {position: item for item, position in self.slots if item not in self.shown and position < self.size}
        pins = [pin for pin in self.include if pin not in self.shown and pin not in dict(self.slots)]
        answer |= zip([position for position in range(self.size) if position not in answer], pins, strict=False)
        return dict(enumerate(self.shown)) | {len(self.shown) + position: item for position, item in answer.items()}

    def gains(self, pool):
        """The gains of the items that compete for this place."""
        members = self.members()
        pool = [i for i in pool if not (self.strategy == "dpp" and self.diversity and self.waits(i, members))]
        bands = {i: 0 if self.is_copy(i) or self.strategy == "mmr" else self.bands[i] for i in pool}
        return {i: self.gain(i, members) for i in pool if bands[i] == max(bands.values())}

    def fill(self, temperature=0, drawn=()):
        """(items, novelties, probabilities). At a temperature, the free places take the items `drawn`."""
        ahead, results = self.given(), []
        while (place := len(self.sequence)) < len(self.shown) + self.size:
            item, chance = ahead.pop(place, None), 1.0
            allowed = self.allowed(ahead, item is None)
            if item is None and not allowed:
                if not ahead:
                    break
                item = ahead.pop(min(ahead))
            keeps_zeros = self.strategy == "mmr" or not self.diversity
            known = [i for i in allowed if i not in self.missing and (self.S[i, i] > 0 or keeps_zeros)]
            top = max(map(self.standing, known), default=0)
            pool = [i for i in known if self.standing(i) == top or self.strategy == "mmr"]
            item = self.missing_due(allowed, known) if item is None else item
            competes = item is None or (item < self.n and item not in self.sequence)
            rivals = pool if competes else [i for i in range(len(self.S)) if i not in self.missing]
            if self.strategy == "dpp" and self.diversity and item != -1:
                members = self.members()
                if all(self.waits(i, members) for i in [*rivals, *([] if item is None else [item])]):
                    self.round_start = place
            if item is None and (gains := self.gains(pool)) and temperature:
                weights = {i: math.exp((gain - max(gains.values())) / temperature) for i, gain in gains.items()}
                item = drawn[place - len(self.shown)]
                chance = weights.get(item, 0) / sum(weights.values())
            elif item is None:
                tied = [i for i in gains if gains[i] >= max(gains.values()) - 1e-10]
                item = max(tied or allowed, key=self.merit)
            if place >= len(self.shown):
                results.append((item, self.novelty(item, self.members()), chance))
            self.sequence.append(item)
        return [[result[k] for result in results] for k in range(3)]


def greedy(*arguments, **controls):
    """(items, novelties)."""
    return Oracle(*arguments, **controls).fill()[:2]
