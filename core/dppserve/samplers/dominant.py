"""Exact m-DPP sampling when a few items hold nearly all the weight, as with relevance scores.

Only the heaviest items, the head H, are decomposed. By Fischer's and Hadamard's inequalities,
det L_X <= det L_{X ∩ H} Π_{i ∈ X - H} L_ii. The right side is the m-DPP of a block-diagonal kernel, whose spectrum is
the head's and the other L_ii. A draw from it is kept with the ratio of the two sides, which is the product of the
tail items' novelties. What is kept follows the m-DPP of L exactly.
"""

import numpy as np

from dppserve.kernels import Similarity, entries
from dppserve.kernels.entries import Form
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiled import compiled
from dppserve.runtime.streams import new_stream, other_key, uniform
from dppserve.samplers.projection import draw_projection
from dppserve.spectra import decompose
from dppserve.spectra.conditioning import conditioned
from dppserve.spectra.decomposition import decomposition_cost
from dppserve.spectra.determinants import novelties
from dppserve.spectra.eigenvector_choice import log_scale_for, logistic, select

_LARGEST_HEAD = 1024
# Each tail item is a chance of rejection, so the head grows until a proposal holds about this few.
_MOST_FROM_TAIL = 5.0
_TRIALS_PER_SAMPLE = 300
_SAMPLES_AT_ONCE = 200


def sample_dominant(
    similarity: Similarity,
    log_quality: Floats,
    size: int,
    include: Indices,
    n_samples: int,
    key: int,
    most_seconds: float,
) -> list[Indices] | None:
    """Samples of `size` items beside those in `include`; None if the weight is too evenly spread for this to pay.

    Costs O(n d + h³) for a head of h items, which may take up to `most_seconds`, and O(n √m + m² d) a trial.
    """
    log_diagonal = similarity.log_diagonal() + 2 * log_quality
    log_diagonal[include] = np.inf
    order = np.argsort(-log_diagonal, kind="stable")[: np.count_nonzero(log_diagonal > -np.inf)]
    in_head, pinned = len(include) + max(24, 2 * size), np.arange(len(include))
    if in_head > len(order):
        return None
    most_from_tail = _MOST_FROM_TAIL if n_samples < 20 else 1.0
    unrelated = _chances(log_diagonal[order[len(include) :]], size)
    while in_head <= min(len(order) * 0.6, _LARGEST_HEAD) and decomposition_cost(in_head, in_head)[0] < most_seconds:
        head, tail = order[:in_head], order[in_head:]
        in_head = in_head * 3 // 2
        if unrelated[len(head) - len(include) :].sum() > most_from_tail / 2:
            continue  # Similarity in the head only moves more weight to the tail.
        spectrum = decompose(similarity.take(head), log_quality[head])
        if spectrum.rank < len(include) + size or spectrum.uncertainty[len(include) + size - 1] > 1e-8:
            continue
        spectrum = conditioned(spectrum, pinned, pinned[:0]).materialised()
        chances = _chances(np.concatenate([spectrum.log_values, log_diagonal[tail]]), size)
        if chances[spectrum.rank :].sum() > most_from_tail:
            continue
        arguments = similarity.form, spectrum.vectors, spectrum.cumulative, chances, order, len(include), size
        samples: list[Indices] = []
        for start in range(0, n_samples, _SAMPLES_AT_ONCE):
            report("samples", start, n_samples)
            stop = min(start + _SAMPLES_AT_ONCE, n_samples)
            drawn = _draw(*arguments, other_key(key, in_head), start, stop)
            if len(drawn) < stop - start:
                break
            samples.extend(np.sort(drawn[:, len(include) :]))
        else:
            return samples
    return None


def _chances(log_values: Floats, size: int) -> Floats:
    return logistic(frozen(log_values), log_scale_for(frozen(np.sort(log_values)[::-1]), float(size)))


@compiled
def _draw(
    form: Form,
    vectors: Floats,
    cumulative: Floats,
    chances: Floats,
    order: Indices,
    n_included: int,
    size: int,
    key: int,
    start: int,
    stop: int,
) -> Indices:
    """One row per sample, included items first. Has no rows if the trials run out."""
    n_head, rank = vectors.shape
    samples, chosen = np.empty((stop - start, n_included + size), np.int64), np.empty(len(chances) + 1, np.int64)
    trials_left = _TRIALS_PER_SAMPLE * (stop - start + 1)
    for index in range(start, stop):
        stream, sample = new_stream(key, index), samples[index - start]
        while trials_left:
            trials_left -= 1
            select(chances, size, stream, chosen)
            from_head = 0
            while from_head < size and chosen[from_head] < rank:
                from_head += 1
            draw_projection(vectors, cumulative, chosen[:from_head], stream, sample[n_included:])
            for k in range(len(sample)):
                own = k - n_included
                sample[k] = order[k if own < 0 else sample[k] if own < from_head else n_head + chosen[own] - rank]
            ratio = 1.0
            if from_head < size:
                for novelty in novelties(entries.correlations(form, sample, sample))[n_included + from_head :]:
                    ratio *= novelty
            if uniform(stream) < ratio:
                break
        else:
            return samples[:0]
    return samples
