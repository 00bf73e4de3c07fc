"""Exact sampling from one Cholesky factor, with no eigenvalues.

**The factor.** Let I + αL = C Cᵀ, and decide the items from last to first. Given that the later items A are in and the
others out, item k is out with probability det W_k / (C_kk² det W_{k+1}), where W_k = C[A, k:] C[A, k:]ᵀ - I. That draws
the DPP of αL; redrawn until its size is m, it is the m-DPP, whatever α is.

**Skipping.** Item k is out with probability at least 1 / C_kk², whatever A is. So that chance is drawn first, for all
items at once, and only the few that survive it are looked at (Launay, Galerne and Desolneux, 2020).

**The tail.** Under steep scores, only the heaviest items H, the head, are factorised. Each of the others, the tail, is
proposed on its own with odds αL_ii, and the set is kept with the product of the tail items' novelties. That is the
ratio of det L_X to det L_{X ∩ H} Π_{i ∈ X - H} L_ii, so what is kept follows the law of L exactly.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.conditions import NO_ITEMS
from dppserve.kernels.entries import LINEAR, Form, dot
from dppserve.kernels.stepwise import append_row
from dppserve.linalg.cholesky import factorise, pivoted_triangle
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import compiled, lean_vectorised
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.streams import Stream, new_stream, uniform
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers.route import ADVICE, Drawable, Drawn, Outline, Preparation, draw_index
from dppserve.spectra.eigenvector_choice import ANY_SIZE, log_scale_for

# With fewer items a decomposition is as quick.
_FEWEST_ITEMS = 32
# Rounding moves the law by about 1e-16 times the factors by which the pivots have cancelled, summed over the items.
_MOST_CANCELLED = 1e7
# An item with these log odds is as good as certain, so larger ones are lowered to it.
_LOG_HEAVIEST = 100.0
_MOST_SCALES = 10
_MOST_TRIALS = 5000
_STRIDE_SECONDS = 0.002
_TILE = 32
_LONGEST_SKIP = 256


@dataclass(frozen=True)
class Factorised(Preparation):
    """C, as the lower half of `triangle` (h, h); None if rounding would show, or no α suits the size.

    `items` holds the included items, then the head, then the tail. `clocks` holds the running sums, over head and tail,
    of -log P(the item is skipped). `size` is that of a typical proposal, and `log_scale` the best guess at log α.
    """

    triangle: Floats | None
    items: Indices
    clocks: Floats
    size: float = 0.0
    log_scale: float = math.nan

    @classmethod
    def of_dpp(cls, triangle: Floats | None, items: Indices) -> "Factorised":
        """For the DPP itself, which has no tail."""
        squares = np.ones(0) if triangle is None else np.maximum(triangle.diagonal() ** 2, 1.0)
        return cls(triangle, frozen(items), frozen(np.log(squares).cumsum()), float((1 - 1 / squares).sum()))


_UNFIT = Factorised(None, NO_ITEMS, np.empty(0))
_NO_FORM = Form(LINEAR, frozen(np.empty((0, 0))), NO_ITEMS, 0.0)


def cost(law: Drawable, n_samples: int) -> Cost | None:
    """O(h² d + h³) for a head of h items, and O(h m² √m) a sample."""
    outline = law.outline
    n, size = outline.n_items - outline.n_included, outline.n_free
    if outline.expected_size is not None or size == 0 or n < max(_FEWEST_ITEMS, 1.25 * size):
        return None
    typical = min(n / 3, 3 * outline.dimension + 50) if size == ANY_SIZE else size
    # One decomposition of lasting items would serve every condition, and many quick draws.
    if outline.lasting and (outline.conditioned or _is_slow_to_reuse(outline, n, typical)):
        return None
    head = n
    if _may_have_tail(outline, n) and (log_quality := law.log_quality) is not None:
        falling = np.sort(2 * log_quality[log_quality > -np.inf])[::-1]
        if len(falling) > size:
            head = _head_size(outline, falling + _first_log_scale(falling, size) + 1, n_samples)
    sorting = n * (1.5e-7 + 3e-10 * outline.dimension)
    return _factor_cost(outline, head) + Cost(sorting + n_samples * _sample_seconds(outline, head, typical), 64 * n)


def draw(law: Drawable, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """None if the factor is unfit, or the draws would take more than `most_seconds`."""
    found = law.prepared("cholesky", Factorised, lambda: _factorised(law, n_samples, most_seconds))
    law.note(*law.similarity.notes)
    return sample(found, law.outline, n_samples, key, most_seconds, law.similarity.form)


def sample(
    found: Factorised, outline: Outline, n_samples: int, key: int, most_seconds: float, form: Form = _NO_FORM
) -> Drawn | None:
    """`draw`, given the factor. `form` is read only for items of the tail."""
    if found.triangle is None:
        return None
    head, size = len(found.triangle), found.size
    room = head if outline.n_free == ANY_SIZE else outline.n_free + 1
    seconds = _sample_seconds(outline, head, size)
    if n_samples * seconds > most_seconds or (outline.lasting and _is_slow_to_reuse(outline, head, size)):
        return None
    announce("Drawing these samples", Cost(n_samples * seconds, 24 * size * (size + n_samples)), ADVICE)
    arguments = form, found.triangle, found.clocks, found.items, outline.n_free, room, key
    samples, stride = list[Indices](), math.ceil(_STRIDE_SECONDS / seconds)
    for start in range(0, n_samples, stride):
        report("samples", start, n_samples)
        drawn, sizes = _draw(*arguments, start, min(start + stride, n_samples))
        if sizes[-1] < 0:
            return None
        samples += [np.sort(drawn[row, :count]) for row, count in enumerate(sizes.tolist())]
    return Drawn(samples, "cholesky")


def _factorised(law: Drawable, n_samples: int, most_seconds: float) -> Factorised:
    pool, size = law.pool, law.outline.n_free
    items = (-pool.log_weights).argsort(kind="stable")[: np.count_nonzero(pool.log_weights > -np.inf)]
    if len(items) <= max(size, 0):
        return _UNFIT
    falling, items = pool.log_weights[items], frozen(np.concatenate([pool.included, items]))
    log_scale = 0.0 if size == ANY_SIZE else _first_log_scale(falling, size)
    return _search(law.outline, pool.similarity, items, falling, log_scale, n_samples, most_seconds)


def _search(
    outline: Outline,
    similarity: Similarity,
    items: Indices,
    falling: Floats,
    log_scale: float,
    n_samples: int,
    most_seconds: float,
) -> Factorised:
    """Factorise at α = exp(log_scale), and correct α by the sizes of a few draws until they are near the size asked.

    `falling` holds log L_ii for the `items` that are not included.
    """
    size, fixed, head = outline.n_free, outline.n_included, 0
    tried: list[tuple[float, float]] = []
    while len(tried) < _MOST_SCALES:
        if head < len(falling) and (not head or head < _head_size(outline, falling + log_scale, n_samples)):
            head = _head_size(outline, falling + log_scale + 1, n_samples)  # α is likely to rise
            needed = _factor_cost(outline, head)
            if outline.scored and needed.seconds > most_seconds:
                break
            announce(f"Factorising this kernel on {head:,} items", needed, ADVICE)
            if size != ANY_SIZE and head > 200 + 12 * size:
                log_scale = _thinned_log_scale(outline, similarity, items, falling[:head], log_scale)
                if math.isnan(log_scale):
                    break
            rows = items[: fixed + head]
            with one_blas_thread() if head > 48 else nullcontext():  # Idle threads would spin during the next step.
                matrix = similarity.correlations(rows, rows)
        report("factorising", len(tried), _MOST_SCALES)
        diagonal = _weigh(matrix, falling, log_scale, fixed)
        if not factorise(matrix) or not len(clocks := _clocks(matrix, diagonal, falling, log_scale, fixed)):
            break
        triangle, clocks = frozen(matrix[fixed:, fixed:]), frozen(clocks)
        if size == ANY_SIZE:
            return Factorised.of_dpp(triangle, items)
        pilots = triangle, clocks[:head], items[fixed : fixed + head], ANY_SIZE, 3 * size + 10, 0, -5 - head // 20, 0
        sizes = _draw(similarity.form, *pilots)[1].tolist()
        mean = sum(sizes) / len(sizes)
        deviation = math.dist(sizes, [mean] * len(sizes)) / math.sqrt(len(sizes))
        from_tail = (clocks.item(-1) - clocks.item(head - 1)) / 3  # About a third of its proposals are kept.
        tried.append((log_scale, mean + from_tail))
        log_scale = _next_log_scale(tried, size)
        if abs(mean + from_tail - size) <= 1.3 * deviation + from_tail + 0.1:
            return Factorised(triangle, items, clocks, size, log_scale)
    return _UNFIT


def _next_log_scale(tried: list[tuple[float, float]], size: int) -> float:
    """A secant step towards `size`, from the pairs of log α and mean size so far; bounded where they are level."""
    scale, mean = tried[-1]
    if len(tried) == 1:
        return scale + 1.5 * math.log((size + 0.5) / (mean + 0.5))
    beyond = [pair for pair in tried if (pair[1] - size) * (mean - size) < 0]
    other_scale, other_mean = beyond[-1] if beyond else tried[-2]
    if mean == size or scale == other_scale:
        return scale
    slope = max((mean - other_mean) / (scale - other_scale), abs((size - mean) / (scale - other_scale)) / 4)
    return scale + (size - mean) / slope


def _thinned_log_scale(
    outline: Outline, similarity: Similarity, items: Indices, falling: Floats, log_scale: float
) -> float:
    """log α for a large head, found on a few items that stand for the others. NaN if a decomposition is better.

    It is better for a kernel of low numerical rank, being quicker both to make and to draw from.
    """
    size, fixed = outline.n_free, outline.n_included
    stride = len(falling) // (100 + 6 * size)
    few = np.r_[: 2 * size, 2 * size : len(falling) : stride]
    items, weights = frozen(items[np.r_[:fixed, fixed + few]]), falling[few] + math.log(stride) * (few >= 2 * size)
    if len(falling) > 600:
        rank = pivoted_triangle(similarity.correlations(items, items), 1e-9)[0].shape[1]
        if rank < min(len(items) // 2, 100):
            return math.nan
    return _search(outline._replace(scored=False), similarity, items, weights, log_scale, 1, math.inf).log_scale


def _first_log_scale(falling: Floats, size: int) -> float:
    """Twice the α at which unrelated items of these log weights would give `size`. Likeness only calls for more."""
    return log_scale_for(frozen(falling[: 4000 + 4 * size]), float(size)) + 0.7


def _may_have_tail(outline: Outline, n_items: int) -> bool:
    return outline.scored and outline.n_free != ANY_SIZE and n_items > 30 + 3 * outline.n_free


def _head_size(outline: Outline, log_weights: Floats, n_samples: int) -> int:
    """The head that costs least, for these falling log odds: each item proposed from the tail risks a rejection."""
    n, size = len(log_weights), outline.n_free
    if not _may_have_tail(outline, n):
        return n
    tails = np.cumsum(np.exp(np.minimum(log_weights[::-1], 0.0)))[::-1]
    least, best, head = math.inf, n, 10 + 2 * size
    while (factorising := _factor_cost(outline, min(head, n)).seconds) < least:
        proposed = float(tails[head]) if head < n else 0.0
        if proposed < 8:
            checking = size * size * (2e-8 + 2e-10 * outline.dimension)
            drawing = n_samples * (_sample_seconds(outline, head, size) + checking)
            seconds = factorising + drawing * math.exp(0.7 * proposed)
            least, best = min((least, best), (seconds, min(head, n)))
        if head >= n:
            break
        head = head * 4 // 3
    return best


def _is_slow_to_reuse(outline: Outline, head: int, size: float) -> bool:
    return _sample_seconds(outline, head, size) > min(max(_factor_cost(outline, head).seconds / 5, 5e-4), 0.01)


def _factor_cost(outline: Outline, head: int) -> Cost:
    rows = head + outline.n_included
    seconds = 5e-5 + rows * (1e-9 * outline.dimension + rows * (outline.entry_seconds + 6e-9 + 1.2e-11 * rows))
    return Cost(seconds, 8 * rows * (rows * (1 + bool(outline.n_included)) + outline.dimension + _LONGEST_SKIP))


def _sample_seconds(outline: Outline, head: int, size: float) -> float:
    trial = 1e-7 * size + size * min(head * (4e-9 + 1e-10 * size), size * (4e-9 * size + 8e-11 * head))
    return 3e-6 + trial * (1 if outline.n_free == ANY_SIZE else 2.5 * math.sqrt(size))


@compiled
def _weigh(matrix: Floats, log_weights: Floats, log_scale: float, n_included: int) -> Floats:
    """Fill the lower triangle with I + αL, from the correlations in the upper triangle, and return its diagonal.

    Included items come first and get no I, which leaves the others their Schur complement.
    """
    n = len(matrix)
    roots, diagonal = np.ones(n), np.ones(n)
    for i in range(n_included, n):
        roots[i] = math.exp(min(log_weights[i - n_included] + log_scale, _LOG_HEAVIEST) / 2)
        diagonal[i] += roots[i] * roots[i]
    for left in range(0, n, _TILE):
        for i in range(left, n):
            for j in range(left, min(left + _TILE, i)):
                matrix[i, j] = matrix[j, i] * roots[i] * roots[j]
    for i in range(n):
        matrix[i, i] = diagonal[i]
    return diagonal


@compiled
def _clocks(factor: Floats, diagonal: Floats, log_weights: Floats, log_scale: float, n_included: int) -> Floats:
    """`Factorised.clocks`, or none if the pivots have cancelled too many digits."""
    clocks, total, among_included, cancelled = np.empty(len(log_weights)), 0.0, 1.0, 0.0
    for i in range(n_included):
        among_included = max(among_included, 1.0 / factor[i, i] ** 2)
    for k in range(len(clocks)):
        i = n_included + k
        if i < len(factor):
            cancelled += diagonal[i] / factor[i, i] ** 2
            total += max(2.0 * math.log(factor[i, i]), 0.0)
        else:
            total += math.log1p(math.exp(min(log_weights[k] + log_scale, _LOG_HEAVIEST)))
        clocks[k] = total
    return clocks if among_included * cancelled < _MOST_CANCELLED else clocks[:0]


@compiled
def _draw(
    form: Form, triangle: Floats, clocks: Floats, items: Indices, size: int, room: int, key: int, start: int, stop: int
) -> tuple[Indices, Indices]:
    """A padded row for each of the samples `start` to `stop`, and their sizes; the last is -1 if the trials ran out.

    A proposal is cut short at `room` items.
    """
    fixed = len(items) - len(clocks)
    samples, sizes = np.empty((stop - start, fixed + room), np.int64), np.empty(stop - start, np.int64)
    members, upper, work = np.empty(room, np.int64), np.empty((room, room)), np.empty((3, room))
    skipped = np.empty((room, _LONGEST_SKIP))
    for index in range(start, stop):
        stream, sample = new_stream(key, index), samples[index - start]
        for _ in range(_MOST_TRIALS):
            count, from_tail = _propose(triangle, clocks, stream, members, upper, work, skipped)
            if size not in (ANY_SIZE, count):
                continue
            for a in range(fixed + count):
                sample[a] = items[a if a < fixed else fixed + members[count - 1 - (a - fixed)]]
            sizes[index - start], kept = fixed + count, 1.0
            if from_tail:
                lengths, lower = np.empty(fixed + count), np.empty((fixed + count, fixed + count))
                for a in range(fixed + count):
                    novelty = append_row(form, sample, lengths, lower, a, 0, 0.0)
                    if a >= fixed + count - from_tail or not novelty:
                        kept *= novelty
            if uniform(stream) < kept:
                break
        else:
            sizes[-1] = -1
            break
    return samples, sizes


@lean_vectorised
def _propose(
    triangle: Floats, clocks: Floats, stream: Stream, members: Indices, upper: Floats, work: Floats, skipped: Floats
) -> tuple[int, int]:
    """Write one proposal into `members`, last item first. Returns its size, and how many are from the tail.

    W is held as Rᵀ diag(pivots) R, with R the unit triangle in `upper`. It has taken in the columns from `done` on.
    """
    pivots, gains = work[0], work[2]
    from_tail, count, k, done = 0, 0, len(clocks), len(triangle)
    while k and from_tail + count < len(members):
        wait = -math.log(1.0 - uniform(stream))
        if wait >= clocks[k - 1]:
            break
        k = draw_index(clocks[:k], 1.0 - wait / clocks[k - 1])
        if k >= len(triangle):
            members[from_tail] = k
            from_tail += 1
            continue
        chosen, growth = members[from_tail : from_tail + count], 1.0
        while done > k:
            width = min(done - k - 1, _LONGEST_SKIP)
            if width > 2 + count // 4:
                _add_columns(triangle, chosen, done - width, width, upper, pivots, skipped)
                done -= width
            else:
                done -= 1
                growth = _add_column(triangle, chosen, done, upper, work)
        square = triangle[k, k] ** 2
        if uniform(stream) * (square - 1.0) < square - growth:
            for a in range(count):
                upper[a, count] = gains[a] * triangle[k, k]
            members[from_tail + count], pivots[count] = k, square / growth - 1.0
            count += 1
    return from_tail + count, from_tail


@lean_vectorised
def _add_column(triangle: Floats, chosen: Indices, k: int, upper: Floats, work: Floats) -> float:
    """Add c cᵀ to W, for c = C[chosen, k], and return the factor by which det W grows. `work[2]` gets R⁻ᵀc / pivots.

    This is method C1 of Gill, Golub, Murray and Saunders (1974).
    """
    pivots, column, gains, count, growth = work[0], work[1], work[2], len(chosen), 1.0
    for a in range(count):
        column[a] = triangle[chosen[a], k]
    for a in range(count):
        lead = column[a]
        grown = growth + lead * lead / pivots[a]
        gain = gains[a] = lead / (pivots[a] * grown)
        pivots[a] *= grown / growth
        growth = grown
        row, rest = upper[a, a + 1 : count], column[a + 1 : count]
        for b in range(len(row)):
            rest[b] -= lead * row[b]
            row[b] += gain * rest[b]
    return growth


@lean_vectorised
def _add_columns(
    triangle: Floats, chosen: Indices, first: int, width: int, upper: Floats, pivots: Floats, block: Floats
) -> None:
    """Add B Bᵀ to W, for B = C[chosen, first : first + width], by one Householder reflection a row."""
    for a in range(len(chosen)):
        source, row = triangle[chosen[a], first : first + width], block[a]
        for j in range(width):
            row[j] = source[j]
    for a in range(len(chosen)):
        row, old = block[a, :width], pivots[a]
        new = pivots[a] = old + dot(row, row)
        root = math.sqrt(old * new)
        for b in range(a + 1, len(chosen)):
            other = block[b, :width]
            product = old * upper[a, b] + dot(row, other)
            share = (product + root * upper[a, b]) / (new + root)
            upper[a, b] = product / new
            for j in range(width):
                other[j] -= share * row[j]
