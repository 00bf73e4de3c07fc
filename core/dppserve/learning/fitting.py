"""Bandwidth, diversity and quality weights by maximum likelihood (Kulesza and Taskar, 2012, with a free bandwidth)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.learning.likelihood import BANDWIDTH, REPULSION, SCALE, SHARPNESS, Likelihood, SwapLikelihood
from dppserve.learning.observations import Checked, Observation, check_observations
from dppserve.learning.preparation import QualityModel, are_possible, keep_choices, keep_possible, restrict
from dppserve.learning.search import BANDWIDTH_RANGE, SHARPNESS_RANGE, choose_repulsion, maximise
from dppserve.runtime.arrays import Floats, Seed
from dppserve.runtime.cost import Cost
from dppserve.runtime.threads import one_blas_thread

_USUAL_EVALUATIONS = 40
_SAMPLING_DIVERSITY = 0.2
_DIVERSITY_WITHOUT_SCORES = 0.5
# Stands for 0, which sampling refuses. It puts exact copies last, so choosers who take those together get 0 itself.
_LEAST_DIVERSITY = 0.01
# Re-ranking weighs quality against scores, so quality is divided by their sharpness, or by this if they count for less.
_LEAST_SHARPNESS = 0.05


@dataclass(frozen=True)
class Fit:
    """Settings to sample and re-rank with. `quality` (n,) is the given one times exp(intercept + weights · f).

    `sharpness` is how closely the choices follow the scores, and `repulsion` how much they avoid similar items.
    Log-likelihoods are means per observation: a DPP's if `repulsion` is 1, and otherwise pseudo-likelihoods. The
    held-out ones are None if nothing was held out.
    """

    kernel: Kernel | None
    diversity: float
    sharpness: float | None
    repulsion: float
    quality: Floats
    quality_weights: Floats
    quality_intercept: float
    log_likelihood: float
    held_out_log_likelihood: float | None
    default_held_out_log_likelihood: float | None
    n_observations: int
    n_held_out: int
    converged: bool
    notes: tuple[str, ...]


@one_blas_thread()
def fit_kernel(
    similarity: Similarity,
    observations: Sequence[Observation],
    *,
    quality_features: ArrayLike | None = None,
    quality: ArrayLike | None = None,
    fixed_size: bool = False,
    fit_bandwidth: bool = True,
    fit_repulsion: bool = True,
    diversity: float | None = None,
    penalty: float = 1.0,
    held_out: float = 0.2,
    rng: Seed = None,
) -> Fit:
    """Fit P(Y) ∝ Π exp(sharpness · z_i) q_i² · det(S_Y)^repulsion, where log q = log quality + a + w · f.

    f are the `quality_features` (n, p) and z each observation's z-scores; δ = repulsion / (repulsion + sharpness).
    The repulsion is 1, which makes this a DPP, unless scored observations show otherwise and no `diversity` is given.
    With `fixed_size` each subset's size is taken as given. Weights of standardised features pay `penalty` / 2 times
    their squares. A first fit leaves out a share `held_out` of the observations, and is scored on them beside the
    default settings; the answer is then fitted to all. Each of about 40 evaluations of a DPP costs O(n³) for each
    distinct list of n candidates and scores.

    >>> points = np.arange(6.0)[:, None]
    >>> seen = [Observation(chosen) for chosen in ([0, 3], [1, 2], [2, 5], [0, 4], [1, 5])]
    >>> fit_kernel(Similarity.of_features(points), seen, fixed_size=True, rng=0).converged
    True
    """
    _check_settings(similarity, diversity, penalty, held_out)
    model = QualityModel(similarity.n_items, quality, quality_features)
    items, checked = restrict(similarity, model, check_observations(observations, similarity.n_items))
    has_bandwidth = fit_bandwidth and similarity.kernel is not None and similarity.kernel.bandwidth is not None
    choices = keep_choices(items, checked)
    has_scores = any(observation.z is not None and observation.z.any() for observation in checked)

    default, free = np.zeros(SCALE + items.design.shape[1]), np.ones(SCALE + items.design.shape[1], np.bool_)
    default[SHARPNESS], default[REPULSION] = _log_sharpness(diversity or _SAMPLING_DIVERSITY), 1.0
    default[SCALE] = -np.median(items.offsets[:-1])
    free[: SCALE + 1] = has_bandwidth, has_scores and diversity is None, False, False
    start = default.copy()
    start[SHARPNESS] = _log_sharpness(diversity or _DIVERSITY_WITHOUT_SCORES)
    if fit_repulsion and free[SHARPNESS] and choices:
        start, free = choose_repulsion(SwapLikelihood(items, choices), start, free, penalty)

    likelihood_of: Callable[[list[Checked]], Likelihood | SwapLikelihood]
    if is_dpp := start[REPULSION] == 1:
        checked, default[BANDWIDTH], notes = keep_possible(items, checked, has_bandwidth, fixed_size)
        start[BANDWIDTH], free[SCALE] = min(start[BANDWIDTH], default[BANDWIDTH]), not fixed_size
        likelihood_of = partial(Likelihood, items, fixed_size=fixed_size)
    else:
        notes = _notes_on_repulsion(float(start[REPULSION]), len(checked) - len(choices))
        checked, start[SCALE], likelihood_of = choices, 0.0, partial(SwapLikelihood, items)

    test, train = _split(checked, held_out, rng)
    scored: list[float | None] = [None, None]
    if test:
        on_train, on_test = likelihood_of(train), likelihood_of(test)
        default = maximise(on_train, default, free & (np.arange(len(free)) == SCALE), penalty)[0]
        start = maximise(on_train, start, free, penalty)[0]
        scored = [on_test(parameters)[0] / len(test) for parameters in (start, default)]
        del on_train, on_test
    elif held_out:
        notes.append("One observation is too few to hold any out.")
    likelihood = likelihood_of(checked)
    best, converged = maximise(likelihood, start, free, penalty)

    sharpness, repulsion = float(np.exp(best[SHARPNESS])), float(best[REPULSION])
    if free[SHARPNESS]:
        diversity = repulsion / (repulsion + sharpness)
        if not repulsion and are_possible(items, checked, best[BANDWIDTH]).all():
            diversity = _LEAST_DIVERSITY
    elif diversity is None:
        diversity = _DIVERSITY_WITHOUT_SCORES
        notes.append("Without scores, diversity cannot be fitted; at 0.5, re-ranking seeks the likeliest subset.")
    for name, place, limits in [("bandwidth", BANDWIDTH, BANDWIDTH_RANGE), ("sharpness", SHARPNESS, SHARPNESS_RANGE)]:
        if free[place] and best[place] in limits:
            notes.append(
                f"The {name} stopped at the end of the range that is searched; the likelihood rises beyond it."
            )
    if not converged:
        notes.append("The search stopped before it converged; these are the best settings that it found.")
    quality_unit = 1.0 if is_dpp else max(sharpness, _LEAST_SHARPNESS)
    fitted, weights, intercept = model.fitted(best[SCALE:] / 2 / quality_unit, notes)
    return Fit(
        kernel=items.widened(best[BANDWIDTH]).kernel,
        diversity=diversity,
        sharpness=sharpness if has_scores else None,
        repulsion=repulsion,
        quality=fitted,
        quality_weights=weights,
        quality_intercept=intercept,
        log_likelihood=likelihood(best)[0] / len(checked),
        held_out_log_likelihood=scored[0],
        default_held_out_log_likelihood=scored[1],
        n_observations=len(checked),
        n_held_out=len(test),
        converged=converged,
        notes=(*similarity.notes, *notes),
    )


def fitting_cost(
    n_items: int, dimension: int, lengths: ArrayLike, n_swaps: float, n_observations: int, fixed_size: bool
) -> Cost:
    """Of `fit_kernel`, where `lengths` holds the length of each distinct list of candidates and scores.

    `n_swaps` is Σ chosen × candidates over the observations, or 0 if the repulsion is not fitted.
    """
    lengths = np.asarray(lengths, np.float64)
    each = float((3e-5 + lengths**2 * (8e-8 + 2e-10 * dimension) + lengths**3 * 1e-10).sum())
    evaluation = (1e-3 + each) * (2.5 if fixed_size else 1) + 1e-7 * n_swaps
    n_bytes = 16 * float((lengths**2).sum()) + 100 * float(lengths.max(initial=0)) ** 2 + 64 * (n_items + n_swaps)
    n_bytes += min(4e7, 64 * float((lengths**2).sum())) + 1000 * n_observations
    return Cost(_USUAL_EVALUATIONS * evaluation + 2e-4 * n_observations + 2e-7 * n_items, n_bytes)


def _notes_on_repulsion(repulsion: float, n_left_out: int) -> list[str]:
    found = "avoid similar items, but not as a DPP does" if repulsion else "show no wish for variety"
    notes = [f"These choices {found}. The settings are for re-ranking, and the likelihoods are pseudo-likelihoods."]
    if n_left_out:
        notes.append(f"{n_left_out:,} observations are left out: they choose nothing, or an item of quality 0.")
    return notes


def _check_settings(similarity: Similarity, diversity: float | None, penalty: float, held_out: float) -> None:
    if similarity.kernel is not None and similarity.kernel.approximation is not None:
        raise InvalidInputError(
            "Fitting uses the exact kernel; leave kernel.approximation out, and add it to the answer."
        )
    if diversity is not None and not 0 < diversity <= 1:
        raise InvalidInputError(
            f"diversity is {diversity:g}; it must be above 0 and at most 1, or left out to be fitted."
        )
    if not 0 <= penalty <= 1e12:
        raise InvalidInputError(f"penalty is {penalty:g}; it must be from 0 to 1e12.")
    if not 0 <= held_out < 1:
        raise InvalidInputError(f"held_out is {held_out:g}; it must be 0 or more, and below 1.")


def _log_sharpness(diversity: float) -> float:
    """log((1 - δ) / δ), kept finite."""
    return float(np.log(max(1 - diversity, 1e-100) / max(diversity, 1e-100)))


def _split(observations: list[Checked], share: float, rng: Seed) -> tuple[list[Checked], list[Checked]]:
    shuffled = [observations[number] for number in np.random.default_rng(rng).permutation(len(observations))]
    count = min(max(1, round(share * len(shuffled))), len(shuffled) - 1) if share else 0
    return shuffled[:count], shuffled[count:]
