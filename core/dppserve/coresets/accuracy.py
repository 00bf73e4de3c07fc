"""How far a coreset's cost is from the data's, at trial parameters and at its own fit; the size that meets a target."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from dppserve.coresets.frame import Frame, Sensitivities
from dppserve.coresets.objectives import evaluation_cost, fit_cost, loss_of
from dppserve.coresets.problem import CoresetProblem, Shape
from dppserve.coresets.schemes import Scheme
from dppserve.linalg.algebra import inverse
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import BLOCK_BYTES, map_blocks, report
from dppserve.runtime.cost import Cost, workspace_budget

N_TRIALS = 64
PILOT_DRAWS = 40
_PILOT_BATCH = 8
MOST_ATTEMPTS = 6
FIRST_SIZE = 128
_CLOSE_ENOUGH = 1.15
_LEAST_GROWTH = 1.2


@dataclass(frozen=True)
class Gauge:
    """Trial parameters, drawn apart from those that shaped the order, and the whole data's cost at each."""

    frame: Frame
    trials: Floats
    totals: Floats

    @classmethod
    def of(cls, problem: CoresetProblem, found: Sensitivities) -> "Gauge":
        """Costs the whole data at 64 parameters. Deterministic."""
        trials = loss_of(problem).trials(problem, found, N_TRIALS, np.random.default_rng(3))
        return cls(found.frame, trials, _total_costs(problem, found.frame, trials))

    @staticmethod
    def cost(shape: Shape) -> Cost:
        """Of `of`."""
        return Cost(3e-3) + evaluation_cost(shape, shape.n_items + min(shape.n_items, 4096), N_TRIALS)

    @staticmethod
    def errors_cost(shape: Shape, size: int, n_draws: int) -> Cost:
        """Of `errors`."""
        fit, n_drawn = fit_cost(shape, size), float(n_draws) * size
        at_trials = evaluation_cost(shape, min(n_drawn, shape.n_items), N_TRIALS) + Cost(1e-7 * n_drawn, 60 * n_drawn)
        at_fits = evaluation_cost(shape, shape.n_items * max(1, n_draws / N_TRIALS), min(n_draws, N_TRIALS))
        return at_trials + at_fits + Cost(n_draws * fit.seconds, fit.bytes)

    def errors(self, problem: CoresetProblem, samples: Indices, weights: Floats) -> Floats:
        """|coreset's cost / data's cost - 1|, for `samples` and `weights` (draws, size). Shape (draws, trials + 1).

        The last column is at the model fitted to that coreset. A fit exploits its own sample, so that error is often
        the largest by far. It costs a pass over the data.
        """
        own = np.zeros(len(samples))
        for start in range(0, len(samples), N_TRIALS):
            draws = slice(start, start + N_TRIALS)
            own[draws] = self.errors_at_fits(problem, samples[draws], weights[draws])
        return np.column_stack([self.errors_at_trials(problem, samples, weights), own])

    def errors_at_fits(self, problem: CoresetProblem, samples: Indices, weights: Floats) -> Floats:
        """The error (draws,) of each coreset at the model fitted to it."""
        loss, fits, estimates = loss_of(problem), list[Floats](), []
        for rows, own_weights in zip(samples, weights, strict=True):
            report("fitting", len(fits), len(samples))
            fits.append(loss.fit(problem, self.frame, rows, own_weights / own_weights.sum()))
            estimates.append(loss.costs(problem, self.frame, fits[-1][None], rows)[0] @ own_weights)
        totals = _total_costs(problem, self.frame, np.array(fits))
        # Where a model fits all the data exactly, both costs are rounding error.
        return np.abs(estimates - totals) * inverse(totals + 1e-12 * self.totals.min())

    def errors_at_trials(self, problem: CoresetProblem, samples: Indices, weights: Floats) -> Floats:
        """The errors (draws, trials) at the fixed trials."""
        rows, columns = np.unique(samples.ravel(), return_inverse=True)
        draws = np.repeat(np.arange(len(samples)), samples.shape[1])
        table = scipy.sparse.csc_array((weights.ravel(), (draws, columns)))
        estimates = np.zeros((len(samples), N_TRIALS))
        step = max(1, BLOCK_BYTES // _row_bytes(problem))
        for start in range(0, len(rows), step):
            report("measuring", start, len(rows))
            costs = loss_of(problem).costs(problem, self.frame, self.trials, rows[start : start + step])
            estimates += table[:, start : start + step] @ costs.T
        return np.abs(estimates - self.totals) * inverse(self.totals)


@dataclass(frozen=True)
class SizeChoice:
    """A size, and the largest error that about 95% of pilot draws of that size stayed within."""

    size: int
    error: float


def choose_size(problem: CoresetProblem, gauge: Gauge, target: float, scheme_of: Callable[[int], Scheme]) -> SizeChoice:
    """A size, close to the smallest, whose pilot draws meet `target`. It is all the items if nothing less does.

    Each attempt builds a scheme. The next size follows a power law through the attempts so far.
    """
    n_included = len(problem.include)
    failed, passed = SizeChoice(n_included, math.inf), SizeChoice(problem.n_weighted, 0.0)
    budget = workspace_budget("Send a size, or a larger target_error.")
    size, attempts = n_included + min(FIRST_SIZE, (problem.n_weighted - n_included) // 2), 0
    while failed.size < size < passed.size:
        pilots = Gauge.errors_cost(problem.shape, size, PILOT_DRAWS)
        budget.spend(f"Trying coresets of {size:,} items", pilots.seconds, pilots.bytes)
        attempt = SizeChoice(size, _pilot_error(problem, gauge, scheme_of(size), target))
        failed, passed = (failed, attempt) if attempt.error <= target else (attempt, passed)
        attempts += 1
        if passed.size <= _CLOSE_ENOUGH * failed.size:
            break
        if attempts < MOST_ATTEMPTS:
            size = _next_size(failed, passed, target)
        elif passed.size == problem.n_weighted:
            size = max(_next_size(failed, passed, target), math.ceil(_LEAST_GROWTH * failed.size))
    return passed


def _pilot_error(problem: CoresetProblem, gauge: Gauge, scheme: Scheme, target: float) -> float:
    """The second largest error of 40 draws, which one more draw exceeds with chance 2 / 41. Stops once above target."""
    samples = scheme.draw(PILOT_DRAWS, np.random.default_rng(4))
    weights = problem.weights_of(samples) / scheme.expected_counts[samples]
    errors = gauge.errors_at_trials(problem, samples, weights).max(axis=1)
    for draws in np.split(np.arange(PILOT_DRAWS), PILOT_DRAWS // _PILOT_BATCH):
        errors[draws] = np.maximum(errors[draws], gauge.errors_at_fits(problem, samples[draws], weights[draws]))
        if np.sort(errors)[-2] > target:
            break
    return float(np.sort(errors)[-2])


def _next_size(failed: SizeChoice, passed: SizeChoice, target: float) -> int:
    """Where the error should fall just below `target`: as size^-0.6, or as the two known errors suggest."""
    has_failed = failed.error < math.inf
    known = failed if has_failed else passed
    rate = 0.6
    if has_failed and passed.error > 0:
        rate = math.log(failed.error / passed.error) / math.log(passed.size / failed.size)
    growth = min(math.log(max(known.error, 1e-300)) - math.log(0.95 * target), 50 * rate) / rate
    guess = known.size * math.exp(growth)
    if guess >= passed.size > 2 * failed.size:
        guess = math.sqrt(max(failed.size, 1) * passed.size)
    return max(failed.size + 1, int(min(max(guess, 1.07 * failed.size), passed.size / 1.07)))


def _row_bytes(problem: CoresetProblem) -> int:
    return 8 * (problem.dimension + 4 * N_TRIALS)


def _total_costs(problem: CoresetProblem, frame: Frame, trials: Floats) -> Floats:
    blocks = map_blocks("trial costs", _cost_block, problem.n_items, _row_bytes(problem), problem, frame, trials)
    return sum(blocks, np.zeros(len(trials)))


def _cost_block(start: int, stop: int, problem: CoresetProblem, frame: Frame, trials: Floats) -> Floats:
    rows = np.arange(start, stop)
    return np.einsum("ti,i->t", loss_of(problem).costs(problem, frame, trials, rows), problem.weights_of(rows))
