"""Maximising a likelihood over some of its parameters."""

import numpy as np
from numpy.typing import NDArray

from dppserve.learning.likelihood import BANDWIDTH, REPULSION, SCALE, SHARPNESS, Likelihood, SwapLikelihood
from dppserve.runtime.arrays import Floats

BANDWIDTH_RANGE = (-14.0, 7.0)
SHARPNESS_RANGE = (-9.0, 7.0)
REPULSION_RANGE = (0.0, 20.0)
MAX_EVALUATIONS = 400
# At a tiny bandwidth all items are unrelated and the likelihood is flat, so a long step there would never come back.
_BANDWIDTH_STRIDE = 1.0
# What a fitted repulsion, and a fitted bandwidth, must each add to the log pseudo-likelihood to be believed.
_EVIDENCE = 5.0


def maximise(
    likelihood: Likelihood | SwapLikelihood, start: Floats, free: NDArray[np.bool_], penalty: float
) -> tuple[Floats, bool]:
    """The parameters that maximise the log-likelihood less `penalty` / 2 · ‖weights‖², and whether they converged.

    Only the `free` ones move, by L-BFGS. The likelihood is concave in the weights, the scale and the sharpness.
    """
    from scipy.optimize import minimize  # slow to import

    parameters, evaluations = start.copy(), 0
    # The weights of log q are half the coefficients of log q².
    stiffness = np.where(np.arange(len(start)) > SCALE, penalty / 4, 0.0)

    def loss(moved: Floats) -> tuple[float, Floats]:
        parameters[free] = moved
        value, gradient = likelihood(parameters, bool(free[BANDWIDTH]))
        count = likelihood.n_observations
        return float(stiffness @ parameters**2 / 2 - value) / count, (stiffness * parameters - gradient)[free] / count

    bounds = np.tile([-1e4, 1e4], (len(start), 1))
    bounds[SHARPNESS], bounds[REPULSION], bounds[SCALE] = SHARPNESS_RANGE, REPULSION_RANGE, (-np.inf, np.inf)
    while free.any():
        stride = parameters[BANDWIDTH] + np.array([-_BANDWIDTH_STRIDE, _BANDWIDTH_STRIDE])
        bounds[BANDWIDTH] = np.clip(stride, *BANDWIDTH_RANGE)

        def stop_at_stride(moved: Floats, stride: Floats = stride) -> None:
            if free[BANDWIDTH] and moved[BANDWIDTH] in stride:
                raise StopIteration

        options = {"maxfun": MAX_EVALUATIONS - evaluations, "maxcor": 30, "ftol": 1e-9, "gtol": 1e-4}
        result = minimize(
            loss,
            parameters[free],
            jac=True,
            method="L-BFGS-B",
            bounds=bounds[free],
            options=options,
            callback=stop_at_stride,
        )
        parameters[free], evaluations = result.x, evaluations + result.nfev
        if evaluations >= MAX_EVALUATIONS:
            return parameters, False
        if parameters[BANDWIDTH] not in stride:
            return parameters, bool(result.success or np.abs(result.jac).max() < 1e-2)
    return parameters, True


def choose_repulsion(
    likelihood: SwapLikelihood, start: Floats, free: NDArray[np.bool_], penalty: float
) -> tuple[Floats, NDArray[np.bool_]]:
    """The best of no repulsion, a DPP's and a fitted one: its parameters, and which of them were fitted.

    Each pays for the parameters that it fits, so that noise is not taken for a wish for variety.
    """
    none_start, none_free, all_free = start.copy(), free.copy(), free.copy()
    none_start[REPULSION], none_free[BANDWIDTH], all_free[REPULSION] = 0.0, False, True
    none = maximise(likelihood, none_start, none_free, penalty)[0]
    dpp = maximise(likelihood, start, free, penalty)[0]
    fitted = maximise(likelihood, dpp, all_free, penalty)[0]
    models = [(none, none_free), (dpp, free), (fitted, all_free)]
    merits = [likelihood(best)[0] - _EVIDENCE * moved[[BANDWIDTH, REPULSION]].sum() for best, moved in models]
    # Rounded, so that data which says nothing of repulsion, such as single clicks, gets none.
    return models[int(np.argmax(np.round(np.array(merits) - merits[0], 2)))]
