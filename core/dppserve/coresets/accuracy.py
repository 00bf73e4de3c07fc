"""How far a coreset's cost is from the data's, at trial parameters and at its own fit; the size that meets a target."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dppserve.coresets.loss import Loss, Shape
from dppserve.coresets.schemes import Scheme
from dppserve.linalg.algebra import inverse
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import map_blocks, report
from dppserve.runtime.cost import Cost, workspace_budget

N_TRIALS = 64
FIRST_SIZE, USUAL_ATTEMPTS = 128, 5
PILOT_DRAWS, _PILOT_BATCH = 40, 8
_CLOSE_ENOUGH = 1.15
# Errors tend to fall as the size to this power.
_USUAL_RATE = 0.6


@dataclass(frozen=True)
class Gauge:
    """Trial parameters, drawn apart from those that shaped the order, and the whole data's cost at each."""

    trials: Floats
    totals: Floats

    @classmethod
    def of(cls, loss: Loss, sensitivities: Floats) -> "Gauge":
        """Deterministic."""
        rng = np.random.default_rng(3)
        trials = loss.trials(*loss.pilot(sensitivities, rng), N_TRIALS, rng)
        return cls(trials, _total_costs(loss, trials))

    @staticmethod
    def cost(shape: Shape) -> Cost:
        """Of `of`."""
        return Cost(3e-3) + shape.costs_cost(shape.n_items + min(shape.n_items, shape.pilot_size), N_TRIALS)

    @staticmethod
    def errors_cost(shape: Shape, size: int, n_draws: int) -> Cost:
        """Of `errors`."""
        each = shape.fit_cost(size) + shape.costs_cost(size, N_TRIALS) + Cost(0, 24 * N_TRIALS * size)
        at_fits = shape.costs_cost(shape.n_items * max(1, n_draws / N_TRIALS), min(n_draws, N_TRIALS))
        return at_fits + Cost(n_draws * each.seconds, each.bytes)

    def errors(self, loss: Loss, samples: Indices, weights: Floats) -> Floats:
        """|coreset's cost / data's cost - 1|, for `samples` and `weights` (draws, size). Shape (draws, trials + 1).

        The last column is at the model fitted to that coreset. A fit exploits its own sample, so that error is often
        the largest by far. Up to 64 fits share one pass over the data.
        """
        estimates, totals = np.empty((2, len(samples), N_TRIALS + 1))
        totals[:, :-1], fits = self.totals, []
        for draw, (items, own) in enumerate(zip(samples, weights, strict=True)):
            report("fitting", draw, len(samples))
            points = loss.points(items)
            fits.append(loss.fit(points, own / own.sum()))
            estimates[draw] = np.vstack([loss.costs(points, self.trials), loss.costs(points, fits[-1][None])]) @ own
            if len(fits) == N_TRIALS or draw + 1 == len(samples):
                totals[draw + 1 - len(fits) : draw + 1, -1], fits = _total_costs(loss, np.array(fits)), []
        # Where a model fits all the data exactly, both costs are rounding error.
        return np.abs(estimates - totals) * inverse(totals + 1e-12 * self.totals.min())


@dataclass(frozen=True)
class SizeChoice:
    """A size, and the largest error that about 95% of pilot draws of that size stayed within."""

    size: int
    error: float


def choose_size(loss: Loss, gauge: Gauge, target: float, scheme_of: Callable[[int], Scheme]) -> SizeChoice:
    """A size, close to the smallest, whose pilot draws meet `target`. It is all the items if nothing less does.

    Each attempt builds a scheme.
    """
    problem, budget = loss.problem, workspace_budget("Send a size, or a larger target_error.")
    failed, passed = SizeChoice(len(problem.include), math.inf), SizeChoice(problem.n_weighted, 0.0)
    size = failed.size + min(FIRST_SIZE, (passed.size - failed.size) // 2)
    while failed.size < size < passed.size and passed.size > _CLOSE_ENOUGH * failed.size:
        pilots = Gauge.errors_cost(Shape.of_problem(problem), size, PILOT_DRAWS)
        budget.spend(f"Trying coresets of {size:,} items", pilots.seconds, pilots.bytes)
        attempt = SizeChoice(size, _pilot_error(loss, gauge, scheme_of(size), target))
        failed, passed = (failed, attempt) if attempt.error <= target else (attempt, passed)
        size = _next_size(failed, passed, target)
    return passed


def _pilot_error(loss: Loss, gauge: Gauge, scheme: Scheme, target: float) -> float:
    """The second largest error of 40 draws, which one more draw exceeds with chance 2 / 41. Stops once above target."""
    errors: list[float] = []
    for samples in np.split(scheme.draw(PILOT_DRAWS, np.random.default_rng(4)), PILOT_DRAWS // _PILOT_BATCH):
        weights = loss.problem.weights_of(samples) / scheme.expected_counts[samples]
        errors = sorted(errors + gauge.errors(loss, samples, weights).max(axis=1).tolist())
        if errors[-2] > target:
            break
    return errors[-2]


def _next_size(failed: SizeChoice, passed: SizeChoice, target: float) -> int:
    """Where a power law through the known errors meets `target`, but never so near either size as to learn little."""
    known, rate = failed if failed.error < math.inf else passed, _USUAL_RATE
    low, high = math.log(max(failed.size, 1)), math.log(passed.size)
    if known is failed and passed.error > 0 and high > low:
        rate = math.log(failed.error / passed.error) / (high - low)
    guess = math.log(known.size) + (math.log(max(known.error, 1e-300)) - math.log(target)) / rate
    margin = min(max(math.log(_CLOSE_ENOUGH), (high - low) / 10), (high - low) / 2)
    guess = min(max(guess, low + margin), high - margin) if guess < high else (low + high) / 2
    return max(failed.size + 1, int(math.exp(guess)))


def _total_costs(loss: Loss, trials: Floats) -> Floats:
    row_bytes = 8 * (len(loss.frame.centre) + 4 * N_TRIALS)
    blocks = map_blocks("trial costs", _cost_block, loss.problem.n_items, row_bytes, loss, trials)
    return sum(blocks, np.zeros(len(trials)))


def _cost_block(start: int, stop: int, loss: Loss, trials: Floats) -> Floats:
    items = np.arange(start, stop)
    return np.einsum("ti,i->t", loss.costs(loss.points(items), trials), loss.problem.weights_of(items))
