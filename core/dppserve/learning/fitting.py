"""Bandwidth, diversity and quality weights by maximum likelihood (Kulesza and Taskar, 2012, with a free bandwidth)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.learning.items import NamedItems
from dppserve.learning.likelihood import (
    BANDWIDTH,
    REPULSION,
    SCALE,
    SHARPNESS,
    DppLikelihood,
    Likelihood,
    SwapLikelihood,
)
from dppserve.learning.observations import MAX_Z, Checked, Observation
from dppserve.runtime.arrays import Floats, Seed
from dppserve.runtime.cost import Cost
from dppserve.runtime.threads import one_blas_thread

_RANGES = {BANDWIDTH: (-14.0, 7.0), SHARPNESS: (-9.0, 7.0), REPULSION: (0.0, 20.0), SCALE: (-np.inf, np.inf)}
_USUAL_EVALUATIONS, _MOST_EVALUATIONS = 40, 400
# At a tiny bandwidth all items are unrelated and the likelihood is flat, so a long step there would never come back.
_BANDWIDTH_STRIDE = 1.0
_MOST_HALVINGS = 10
# What a fitted repulsion, and a fitted bandwidth, must each add to the log pseudo-likelihood to be believed.
_EVIDENCE = 5.0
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
    items = NamedItems(similarity, observations, quality, quality_features)
    checked, choices = items.observations, list(filter(items.is_choice, items.observations))
    has_bandwidth = fit_bandwidth and similarity.kernel is not None and similarity.kernel.bandwidth is not None
    has_scores = any(seen.z is not None and seen.z.any() for seen in checked)

    start: Floats = np.zeros(SCALE + items.design.shape[1])
    free: NDArray[np.bool_] = np.ones(len(start), np.bool_)
    start[: SCALE + 1] = 0.0, _log_sharpness(diversity or _DIVERSITY_WITHOUT_SCORES), 1.0, -items.typical_offset
    free[: SCALE + 1] = has_bandwidth, has_scores and diversity is None, False, False
    default = start.copy()
    default[SHARPNESS] = _log_sharpness(diversity or _SAMPLING_DIVERSITY)
    if fit_repulsion and free[SHARPNESS] and choices:
        start, free = _choose_repulsion(SwapLikelihood(items, choices), start, free, penalty)

    likelihood_of: Callable[[list[Checked]], Likelihood]
    if is_dpp := start[REPULSION] == 1:
        checked, default[BANDWIDTH], notes = _keep_possible(items, has_bandwidth, fixed_size)
        start[BANDWIDTH], free[SCALE] = min(start[BANDWIDTH], default[BANDWIDTH]), not fixed_size
        likelihood_of = partial(DppLikelihood, items, fixed_size=fixed_size)
    else:
        found = "avoid similar items, but not as a DPP does" if start[REPULSION] else "show no wish for variety"
        notes = [f"These choices {found}. The settings are for re-ranking, and the likelihoods are pseudo-likelihoods."]
        if n_left_out := len(checked) - len(choices):
            notes.append(f"{n_left_out:,} observations are left out: they choose nothing, or an item of quality 0.")
        checked, start[SCALE], likelihood_of = choices, 0.0, partial(SwapLikelihood, items)

    shuffled = [checked[number] for number in np.random.default_rng(rng).permutation(len(checked))]
    n_held_out = min(max(1, round(held_out * len(checked))), len(checked) - 1) if held_out else 0
    scored: list[float | None] = [None, None]
    if n_held_out:
        on_test, on_train = likelihood_of(shuffled[:n_held_out]), likelihood_of(shuffled[n_held_out:])
        default = _maximise(on_train, default, free & (np.arange(len(free)) == SCALE), penalty)[0]
        start = _maximise(on_train, start, free, penalty)[0]
        scored = [on_test(start)[0], on_test(default)[0]]
        del on_train, on_test
    elif held_out:
        notes.append("One observation is too few to hold any out.")
    best, converged = _maximise(likelihood := likelihood_of(checked), start, free, penalty)

    sharpness, repulsion = float(np.exp(best[SHARPNESS])), float(best[REPULSION])
    if free[SHARPNESS]:
        diversity = repulsion / (repulsion + sharpness)
        if not repulsion and items.are_possible(checked, best[BANDWIDTH]).all():
            diversity = _LEAST_DIVERSITY
    elif diversity is None:
        diversity = _DIVERSITY_WITHOUT_SCORES
        notes.append("Without scores, diversity cannot be fitted; at 0.5, re-ranking seeks the likeliest subset.")
    for name, place in [("bandwidth", BANDWIDTH), ("sharpness", SHARPNESS)]:
        if free[place] and best[place] in _RANGES[place]:
            notes.append(
                f"The {name} stopped at the end of the range that is searched; the likelihood rises beyond it."
            )
    if not converged:
        notes.append("The search stopped before it converged; these are the best settings that it found.")
    quality_unit = 1.0 if is_dpp else max(sharpness, _LEAST_SHARPNESS)
    fitted, weights, intercept = items.quality(best[SCALE:] / 2 / quality_unit, notes)
    return Fit(
        kernel=items.widened(best[BANDWIDTH]).kernel,
        diversity=diversity,
        sharpness=sharpness if has_scores else None,
        repulsion=repulsion,
        quality=fitted,
        quality_weights=weights,
        quality_intercept=intercept,
        log_likelihood=likelihood(best)[0],
        held_out_log_likelihood=scored[0],
        default_held_out_log_likelihood=scored[1],
        n_observations=len(checked),
        n_held_out=n_held_out,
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


def _keep_possible(items: NamedItems, can_narrow: bool, fixed_size: bool) -> tuple[list[Checked], float, list[str]]:
    """The observations that some DPP can explain, the log factor on the bandwidth at which it does, and notes."""
    notes, log_factors = [], -np.log(2) * np.arange(_MOST_HALVINGS + 1 if can_narrow else 1)
    possible = items.are_possible(items.observations, log_factors[-1])
    if not possible.all():
        notes.append(
            f"{int((~possible).sum()):,} observations, the first of them observations[{possible.argmin()}], are left "
            "out as impossible: they choose an item of quality 0, a zero vector, items that are the same, or more "
            "items than the kernel's rank."
        )
    kept = [seen for seen in compress(items.observations, possible) if len(seen.chosen if fixed_size else seen.rows)]
    if n_left_out := int(possible.sum()) - len(kept):
        what = "choose nothing, which says nothing at a fixed size" if fixed_size else "have no candidates"
        notes.append(f"{n_left_out:,} observations are left out: they {what}.")
    if not any(len(seen.chosen) for seen in kept):
        raise InvalidInputError(" ".join(["observations hold no chosen item to learn from.", *notes]))
    if any(seen.z is not None and np.abs(seen.z).max() == MAX_Z for seen in kept):
        notes.append(f"Scores more than {MAX_Z:,.0f} deviations from the mean count as that far.")
    halvings = 0
    while halvings < len(log_factors) - 1 and not items.are_possible(kept, log_factors[halvings]).all():
        halvings += 1
    if halvings:
        notes.append(f"The default is scored at 1/{2**halvings} of its bandwidth, where every observation is possible.")
    return kept, float(log_factors[halvings]), notes


def _choose_repulsion(
    likelihood: SwapLikelihood, start: Floats, free: NDArray[np.bool_], penalty: float
) -> tuple[Floats, NDArray[np.bool_]]:
    """The best of no repulsion, a DPP's and a fitted one: its parameters, and which of them were fitted.

    Each pays for the parameters that it fits, so that noise is not taken for a wish for variety.
    """
    none_start, none_free, all_free = start.copy(), free.copy(), free.copy()
    none_start[REPULSION], none_free[BANDWIDTH], all_free[REPULSION] = 0.0, False, True
    none = _maximise(likelihood, none_start, none_free, penalty)[0]
    dpp = _maximise(likelihood, start, free, penalty)[0]
    models = [(none, none_free), (dpp, free), (_maximise(likelihood, dpp, all_free, penalty)[0], all_free)]
    merits = [
        likelihood(best)[0] * likelihood.n_observations - _EVIDENCE * moved[[BANDWIDTH, REPULSION]].sum()
        for best, moved in models
    ]
    # Rounded, so that data which says nothing of repulsion, such as single clicks, gets none.
    return models[int(np.argmax(np.round(np.array(merits) - merits[0], 2)))]


def _maximise(likelihood: Likelihood, start: Floats, free: NDArray[np.bool_], penalty: float) -> tuple[Floats, bool]:
    """The parameters that maximise the log-likelihood less `penalty` / 2 · ‖weights‖², and whether they converged.

    Only the `free` ones move, by L-BFGS. The likelihood is concave in the weights, the scale and the sharpness.
    """
    from scipy.optimize import minimize  # slow to import

    parameters, left = start.copy(), _MOST_EVALUATIONS
    bounds = np.array([_RANGES.get(place, (-1e4, 1e4)) for place in range(len(start))])
    # The weights of log q are half the coefficients of log q².
    stiffness = (np.arange(len(start)) > SCALE) * penalty / 4 / likelihood.n_observations

    def loss(moved: Floats) -> tuple[float, Floats]:
        parameters[free] = moved
        value, gradient = likelihood(parameters, bool(free[BANDWIDTH]))
        return float(stiffness @ parameters**2 / 2 - value), (stiffness * parameters - gradient)[free]

    def stop_at_stride(moved: Floats) -> None:
        if free[BANDWIDTH] and moved[BANDWIDTH] in stride:
            raise StopIteration

    search = partial(minimize, loss, jac=True, method="L-BFGS-B", callback=stop_at_stride)
    while free.any() and left > 0:
        stride = parameters[BANDWIDTH] + np.array([-_BANDWIDTH_STRIDE, _BANDWIDTH_STRIDE])
        bounds[BANDWIDTH] = np.clip(stride, *_RANGES[BANDWIDTH])
        options = {"maxfun": left, "maxcor": 30, "ftol": 1e-9, "gtol": 1e-4}
        result = search(parameters[free], bounds=bounds[free], options=options)
        parameters[free], left = result.x, left - result.nfev
        if left > 0 and parameters[BANDWIDTH] not in stride:
            return parameters, bool(result.success or np.abs(result.jac).max() < 1e-2)
    return parameters, left > 0
