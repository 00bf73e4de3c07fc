"""Exact sampling under `include` and `exclude`, straight from the unconditioned spectrum.

A sample that holds an excluded item is drawn again. The included items, A, are pinned as follows.
A sample is a projection DPP on eigenvectors J, and given A ⊆ X the chance of J gains the factor det U_AJ U_AJᵀ. By the
Cauchy-Binet formula that is Σ det² U_AT over the T ⊆ J with |T| = |A|. So T is drawn from the projection DPP that the
rows U_A diag(√p) span, the other eigenvectors join by their usual chances p, and the chain rule starts from A.
"""

import math

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import compiled
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.streams import Stream, new_stream, other_key
from dppserve.samplers.projection import draw_projection
from dppserve.samplers.spectral import BATCHED_FROM, Ensemble, draw_seconds
from dppserve.spectra.decomposition import decomposition_cost
from dppserve.spectra.eigenvector_choice import ANY_SIZE, log_scale_for, logistic, select
from dppserve.spectra.spectrum import Spectrum

# Below this chance of an item, given those before it, the rounding of its row of U would show.
_LEAST_CHANCE = 1e-12
_MOST_TRIALS = 2000
# Redrawing pays while a sample holds fewer than this many excluded items, on average.
_MOST_EXCLUDED_PER_SAMPLE = 3.0
# Samples that rounding could move by more than this are left to the conditioned spectrum, which notes or refuses them.
_NEGLIGIBLE = 1e-8


def sample_conditioned(
    spectrum: Spectrum, size: int | None, include: Indices, exclude: Indices, n_samples: int, key: int
) -> list[Indices] | None:
    """The other items of samples of `size` in all (None: any); None where a conditioned spectrum serves better."""
    if size is not None and not len(include) < size <= spectrum.rank:
        return None
    ensemble = Ensemble(spectrum, size)
    typical = math.ceil(ensemble.expected_size)
    uncertainty = spectrum.uncertainty[: typical + len(include)].max(initial=0.0)
    if uncertainty > _NEGLIGIBLE or (len(include) and typical >= BATCHED_FROM):
        return None
    in_a_sample = ensemble.inclusion_probabilities(exclude).sum() if len(exclude) else 0.0
    once = n_samples * (1e-5 + draw_seconds(typical, spectrum.rank))
    again = once * math.expm1(min(in_a_sample, _MOST_EXCLUDED_PER_SAMPLE))
    if in_a_sample > _MOST_EXCLUDED_PER_SAMPLE or again > 0.01 + decomposition_cost(*spectrum.vectors.shape).seconds:
        return None
    announce("Drawing under include and exclude", Cost(once + again))
    excluded, samples = set(exclude.tolist()), list[Indices]()
    for attempt in range(1, 300):
        count, own = n_samples - len(samples), other_key(key, attempt)
        if len(include):
            drawn = sample_pinned(spectrum, ANY_SIZE if size is None else size, include, count, own)
        else:
            drawn = ensemble.sample(count, rng=own)
        samples += [sample for sample in drawn or () if excluded.isdisjoint(sample.tolist())]
        if len(samples) == n_samples:
            return samples
        if drawn is None or (not samples and attempt * n_samples >= 150):
            break
    return None


def sample_pinned(spectrum: Spectrum, size: int, include: Indices, n_samples: int, key: int) -> list[Indices] | None:
    """The other items of samples of `size` in all (or ANY_SIZE); None if `include` is too unlikely for this route.

    Costs O(r |A|²) once, and then O(r √m + m³) a sample.
    """
    rows, others = spectrum.rows(include), float(size - len(include))
    aim = others + len(include) / 2
    for _ in range(1 if size == ANY_SIZE else 2):  # Any α is exact; the second makes the right size likely.
        chances = logistic(spectrum.log_values, 0.0 if size == ANY_SIZE else log_scale_for(spectrum.log_values, aim))
        basis, triangle = np.linalg.qr((rows * np.sqrt(chances)).T)
        aim = others + float(chances @ np.square(basis).sum(axis=1))
    if len(triangle) < len(include) or np.square(triangle.diagonal()).min() < _LEAST_CHANCE:
        return None
    span, samples = Spectrum.of_eigenvectors(basis, -np.arange(float(len(include)))), []  # only for its tables
    tables = spectrum.vectors, spectrum.cumulative, span.vectors, span.cumulative
    for index in range(n_samples):
        report("samples", index, n_samples)
        found, sample = _draw(*tables, chances, size, np.array(include), new_stream(key, index))
        if not found:
            return None
        samples.append(sample)
    return samples


@compiled
def _draw(
    vectors: Floats,
    cumulative: Floats,
    span: Floats,
    span_cumulative: Floats,
    chances: Floats,
    size: int,
    include: Indices,
    stream: Stream,
) -> tuple[bool, Indices]:
    every, needed = np.arange(len(include)), np.empty(len(include), np.int64)
    raised, chosen = chances.copy(), np.empty(len(chances) + 1, np.int64)
    for _ in range(_MOST_TRIALS):
        draw_projection(span, span_cumulative, every, every[:0], stream, needed)
        for j in needed:
            raised[j] = 1.0
        count = select(raised, ANY_SIZE, stream, chosen)
        if size in (ANY_SIZE, count):
            sample = np.empty(count - len(include), np.int64)
            draw_projection(vectors, cumulative, chosen[:count], include, stream, sample)
            return True, sample
        for j in needed:
            raised[j] = chances[j]
    return False, needed
