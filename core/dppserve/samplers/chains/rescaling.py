"""The factor α at which the DPP of α L has a given expected size, estimated without a decomposition.

The mean size grows with log α at a rate equal to the size's variance, so an add-delete-swap chain gives both parts of a
Newton step. After a few full steps the gain falls as 1 / j (Robbins and Monro), which averages the noise away.
"""

import math

import numpy as np

from dppserve.kernels.novelty.pivot_search import PivotSearch
from dppserve.kernels.novelty.pool import Pool
from dppserve.runtime.cost import Budget
from dppserve.runtime.streams import new_stream
from dppserve.samplers.chains.walk import Walk

_STAGE = "rescaling"
_FULL_STEPS, _AVERAGED_STEPS = 16, 24
_LARGEST_STEP = 1.5
_LEAST_VARIANCE = 0.02
# With x = α tr L, the mean size lies between x / (1 + x) and x. Below this, that is closer than a chain would come.
_RARELY_ANY = 0.03


def rescaling_steps(size: float) -> int:
    """How many chain steps `estimate_log_scale` takes."""
    return (_FULL_STEPS // 4 + _AVERAGED_STEPS) * _run_length(size)


def estimate_log_scale(pool: Pool, search: PivotSearch, walk: Walk, target: float, budget: Budget) -> tuple[float, str]:
    """log α for `target` free items on average, and a note that gives its error. The same every time.

    `walk` starts from the ceil(target) free pivots of `search`.
    """
    if target < _RARELY_ANY:
        log_diagonal = search.pivots.first(len(pool.included)).log_weights_left(pool, budget)
        log_scale, error = math.log(target) - float(np.logaddexp.reduce(log_diagonal)), target * target
    else:  # The last pivot's key is about 1 / α.
        log_scale, error = _follow(walk, target, math.log(target / math.ceil(target)) - search.log_keys[-1])
    note = (
        f"L was multiplied by exp({log_scale:.6g}). That factor is estimated, so the expected size may differ from the "
        f"one asked for by about {error:.2g}."
    )
    return log_scale, note


def _follow(walk: Walk, target: float, log_scale: float) -> tuple[float, float]:
    """log α, and the standard error of the mean size."""
    stream, runs, variance, misses = new_stream(0, 0), _FULL_STEPS + _AVERAGED_STEPS, 0.0, []
    for run in range(runs):
        averaged = max(run - _FULL_STEPS + 1, 0)
        steps = _run_length(target) // (1 if averaged else 4)
        tally = walk.advance(steps, log_scale, stream, _STAGE, run, runs)
        mean = tally.total / steps
        variance += (tally.squares / steps - mean * mean - variance) / max(averaged, 1)
        newton = (target - mean) / max(variance, _LEAST_VARIANCE * min(target, 1.0))
        log_scale += min(max(newton, -_LARGEST_STEP), _LARGEST_STEP) / max(averaged, 1)
        misses.append(mean - target)
    return log_scale, math.sqrt(np.mean(np.square(misses[_FULL_STEPS:])) / _AVERAGED_STEPS)


def _run_length(size: float) -> int:
    return max(8000, 64 * math.ceil(size))
