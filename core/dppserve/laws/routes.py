"""Which exact sampler serves a law. The choice depends on the question alone, never on what happens to be cached."""

import math
from typing import NamedTuple

import numpy as np

from dppserve.errors import BeyondLimitsError
from dppserve.laws.target import Target
from dppserve.runtime.arrays import Indices
from dppserve.runtime.memo import Memo, forgetful
from dppserve.runtime.streams import other_key
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers import intermediate
from dppserve.samplers.dominant import sample_dominant
from dppserve.samplers.pinned import sample_pinned
from dppserve.samplers.sequential import Sequence, sequence_seconds
from dppserve.samplers.spectral import BATCHED_FROM, Ensemble
from dppserve.spectra.decomposition import decomposition_cost, low_rank_landmarks
from dppserve.spectra.eigenvector_choice import ANY_SIZE

# Redrawing until no excluded item turns up pays while a sample holds fewer than this many of them, on average.
_MOST_EXCLUDED_PER_SAMPLE = 3.0
# A decomposition serves all later questions, so a quick one is always made, and a slow one if nothing else is exact.
_QUICK_SECONDS, _SLOW_SECONDS = 3.0, 100.0
_QUICK_DRAW_SECONDS = 0.02
# A pilot of independent proposals is worth its time before a Cholesky factor that takes longer than this.
_PILOT_FROM_SECONDS = 0.006
_LARGEST_FOR_LANDMARKS = 150_000
# Shortcuts leave samples that rounding could move by more than this to the route that notes or refuses it.
_NEGLIGIBLE = 1e-8


class Drawn(NamedTuple):
    """`exact` is False if the rescaling to an expected size had to be estimated, or rounding moves the law."""

    samples: list[Indices]
    method: str
    exact: bool = True


def sample_exactly(law: Target, n_samples: int, key: int) -> Drawn:
    """Independent sorted samples."""
    law.require_possible()
    return _by_spectrum(law, n_samples, key) if law.delicate else _by_quickest(law, n_samples, key)


def _by_spectrum(law: Target, n_samples: int, key: int) -> Drawn:
    return Drawn(_with_included(law, law.ensemble.sample(n_samples, rng=key)), "spectral")


def _with_included(law: Target, samples: list[Indices]) -> list[Indices]:
    return [np.sort(np.concatenate([sample, law.include])) for sample in samples] if len(law.include) else samples


def _by_quickest(law: Target, n_samples: int, key: int) -> Drawn:
    method = "rejection"
    seconds = _sequence_seconds(law, n_samples)
    samples = _by_dominant_items(law, n_samples, key, seconds / 2)
    quick = _independent(law) if samples is None and _PILOT_FROM_SECONDS < seconds < math.inf else None
    if quick is not None and n_samples * quick.seconds_per_sample < seconds / 2:
        return _by_intermediate(law, quick, n_samples, key)
    if samples is None and seconds < math.inf:
        samples, method = _by_sequence(law, n_samples, key), "cholesky"
    if samples is None:
        if (prepared := intermediate_route(law, n_samples)) is not None:
            return _by_intermediate(law, prepared, n_samples, key)
        method = "spectral"
        samples = _by_whole_spectrum(law, n_samples, key) or law.ensemble.sample(n_samples, rng=key)
    return Drawn(_with_included(law, samples), method)


def intermediate_route(law: Target, n_samples: int) -> intermediate.Prepared | None:
    """What intermediate sampling needs, for a kernel whose decomposition would cost more than that; otherwise None."""
    n = law.items.n_items
    if law.delicate:
        return None
    dense_seconds = decomposition_cost(n, n)[0]
    if dense_seconds < _QUICK_SECONDS or law.items.is_marginal or law.items.rank_bound <= n:
        return None
    if (quick := _independent(law)) is not None and n_samples * quick.seconds_per_sample < _QUICK_SECONDS:
        return quick
    if n <= _LARGEST_FOR_LANDMARKS and low_rank_landmarks(law.similarity, n, law.memo) is not None:
        return None
    rescaled = law.size is None and law.target_size is not None
    if rescaled and dense_seconds < _SLOW_SECONDS:
        return None

    def prepare() -> intermediate.Prepared:
        return intermediate.prepare(
            law.similarity(),
            law.items.log_quality(),
            law.size,
            expected_size=law.target_size if rescaled else None,
            include=law.include,
            exclude=law.exclude,
        )

    try:
        prepared = _memo(law)(f"intermediate/{law.size}/{law.target_size}", intermediate.Prepared, prepare)
    except BeyondLimitsError:
        return None  # A decomposition may still fit, and says what would if it does not.
    return prepared if n_samples * prepared.seconds_per_sample < dense_seconds else None


def _memo(law: Target) -> Memo:
    """For results that depend on what is included and excluded."""
    return forgetful if len(law.include) or len(law.exclude) else law.memo


def _independent(law: Target) -> intermediate.Prepared | None:
    """Independent proposals, if a pilot shows that they give an m-DPP sample quickly."""
    if (size := law.size) is None:
        return None

    def prepare() -> intermediate.Prepared:
        log_quality = law.conditioned_log_quality
        return intermediate.prepare_independent(law.similarity(), log_quality, size, include=law.include)

    prepared = _memo(law)(f"independent/{size}", intermediate.Prepared, prepare)
    return prepared if prepared.seconds_per_sample < _QUICK_DRAW_SECONDS else None


def _by_intermediate(law: Target, prepared: intermediate.Prepared, n_samples: int, key: int) -> Drawn:
    similarity = law.similarity()
    law.note(*similarity.notes, *prepared.notes)
    return Drawn(intermediate.sample(prepared, similarity, n_samples, rng=key), "intermediate", prepared.exact)


def _by_dominant_items(law: Target, n_samples: int, key: int, most_seconds: float) -> list[Indices] | None:
    if not law.items.one_off or law.items.is_marginal or law.gaps is None:
        return None
    if law.size is None or law.size == len(law.include):
        return None
    similarity = law.similarity()
    law.note(*similarity.notes)
    size = int(law.size) - len(law.include)
    return sample_dominant(similarity, law.gaps.log_quality, size, law.include, n_samples, key, most_seconds)


def _sequence_seconds(law: Target, n_samples: int) -> float:
    """What the Cholesky route would take; infinite if it does not apply, or a decomposition is the better buy."""
    items = law.items
    if not (items.one_off or items.narrowed) or items.is_marginal or law.target_size != law.size:
        return math.inf
    rank = min(items.rank_bound, items.n_items)
    size = rank / 2 if law.size is None else law.size - len(law.include)
    seconds = sequence_seconds(items.n_items, items.dimension, size, n_samples, redrawn=law.size is not None)
    return seconds if size > 0 and seconds < decomposition_cost(items.n_items, rank)[0] else math.inf


def _by_sequence(law: Target, n_samples: int, key: int) -> list[Indices] | None:
    size = ANY_SIZE if law.size is None else int(law.size) - len(law.include)

    def factorise() -> Sequence:
        log_quality = law.conditioned_log_quality
        with one_blas_thread():  # On a busy machine, threads wait on each other for far longer than this takes.
            return Sequence.of(law.similarity(), log_quality, size, law.include)

    sequence = _memo(law)(f"sequence/{size}", Sequence, factorise)
    if sequence.triangle is None:
        return None
    law.note(*sequence.notes)
    return sequence.sample(size, n_samples, key)


def _by_whole_spectrum(law: Target, n_samples: int, key: int) -> list[Indices] | None:
    """Condition with no new decomposition: start from the included items, and redraw until no excluded one turns up."""
    if not len(law.exclude) + len(law.include) or law.items.one_off or law.target_size != law.size:
        return None
    spectrum, size = law.whole_spectrum, ANY_SIZE if law.size is None else int(law.size)
    if size > spectrum.rank or size == len(law.include) or (len(law.include) and law.items.is_marginal):
        return None
    ensemble = Ensemble(spectrum, law.size)
    if spectrum.uncertainty[: math.ceil(ensemble.expected_size) + len(law.include)].max(initial=0.0) > _NEGLIGIBLE:
        return None
    if len(law.include) and ensemble.expected_size >= BATCHED_FROM:
        return None
    if len(law.exclude) and ensemble.inclusion_probabilities(law.exclude).sum() > _MOST_EXCLUDED_PER_SAMPLE:
        return None
    excluded, samples = set(law.exclude.tolist()), list[Indices]()
    for attempt in range(1, 300):
        count, own = n_samples - len(samples), other_key(key, attempt)
        drawn = (
            sample_pinned(spectrum, size, law.include, count, own)
            if len(law.include)
            else ensemble.sample(count, rng=own)
        )
        if drawn is None:
            break
        samples += [sample for sample in drawn if excluded.isdisjoint(sample.tolist())]
        if len(samples) == n_samples:
            return samples
        if not samples and attempt * n_samples >= 150:
            break
    return None
