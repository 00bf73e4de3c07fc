"""Drawing coresets: one call for one coreset, or a sampler that keeps its work for many."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from dppserve.coresets.accuracy import FIRST_SIZE, N_TRIALS, PILOT_DRAWS, USUAL_ATTEMPTS, Gauge, SizeChoice, choose_size
from dppserve.coresets.clustering import Clustering
from dppserve.coresets.loss import Frame, Loss, Sensitivities, Shape
from dppserve.coresets.ordering import line_order, ordering_cost
from dppserve.coresets.problem import CoresetProblem, numbered, require_count
from dppserve.coresets.regression import Linear, Logistic
from dppserve.coresets.schemes import FourierScheme, IndependentScheme, Scheme, projection_scheme
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve.kernels.frames import read_frame
from dppserve.kernels.kernel import as_kernel
from dppserve.runtime.arrays import Floats, Indices, Seed
from dppserve.runtime.cost import Cost
from dppserve.runtime.memo import Fetch, remembering
from dppserve.samplers.spectral import draw_seconds

Method = Literal["projection", "m_dpp", "iid_sensitivity", "iid_uniform"]

_LOSSES: dict[str | None, type[Loss]] = {"linear_regression": Linear, "logistic_regression": Logistic}
_NO_COST = f"No cost was named, so errors are those of the summed squared distance to {N_TRIALS} trial points."


@dataclass(frozen=True)
class Coreset:
    """Σ weights[j] f(x[indices[j]]) is an unbiased estimate of Σ w_i f(x_i), for any f.

    On request, `mean_error` and `max_error` are its relative cost errors at 64 trial parameters and at the model
    fitted to this coreset. They are measured, and are no bound on other parameters.
    """

    indices: Indices
    weights: Floats
    mean_error: float | None = None
    max_error: float | None = None
    notes: tuple[str, ...] = ()


class CoresetSampler:
    """Coresets of one problem. The first of each size takes time linear in n; later ones O(size log n).

    `kernel` gives the bandwidth and rank of `m_dpp`. `memo` replaces the sampler's own memory by an outside cache.

    >>> sampler = CoresetSampler(CoresetProblem.of(np.arange(200.0).reshape(100, 2), objective="uniform"))
    >>> [float(batch.weights.sum().round()) for batch in sampler.sample(10, n_samples=2, rng=0)]
    [100.0, 100.0]
    """

    def __init__(
        self,
        problem: CoresetProblem,
        *,
        method: Method = "projection",
        kernel: Kernel | None = None,
        memo: Fetch | None = None,
    ) -> None:
        self.problem, self.method, self.kernel = problem, method, as_kernel(kernel)
        self._memo = memo or remembering()
        if method not in get_args(Method):
            raise InvalidInputError(f"method is {method!r}; choose one of {', '.join(get_args(Method))}.")
        if self.kernel != Kernel() and method != "m_dpp":
            raise InvalidInputError(f"kernel goes with method m_dpp; {method} uses none.")
        if problem.strata is not None and method != "projection":
            raise InvalidInputError(f"strata go with method projection; {method} cannot fix their counts.")

    def sample(self, size: int, n_samples: int = 1, *, with_error: bool = False, rng: Seed = None) -> list[Coreset]:
        """Independent coresets of `size` items, with weight = input weight / expected count. Exact."""
        require_count(n_samples, "n_samples")
        scheme = self.scheme(size)
        samples = scheme.draw(n_samples, np.random.default_rng(rng))
        rows, weights = (
            self.problem.rows_of(samples),
            self.problem.weights_of(samples) / scheme.expected_counts[samples],
        )
        if not with_error:
            return [Coreset(*pair, notes=scheme.notes) for pair in zip(rows, weights, strict=True)]
        notes = (*scheme.notes, _NO_COST) if self.problem.objective in (None, "uniform") else scheme.notes
        errors = self._gauge().errors(self._loss(), samples, weights)
        results = zip(rows, weights, errors.mean(axis=1).tolist(), errors.max(axis=1).tolist(), strict=True)
        return [Coreset(*result, notes) for result in results]

    def size_for(self, target_error: float) -> int:
        """A size at which about 95% of coresets have a `max_error` within `target_error`. Builds a few schemes."""
        if not 0 < target_error < np.inf:
            raise InvalidInputError(f"target_error is {target_error}; it must be above 0, such as 0.05 for 5%.")
        if self.method == "m_dpp":
            raise InvalidInputError("target_error tries several sizes, which m_dpp is too slow for; send a size.")
        key = _key(self.method, self.kernel, None, target_error)
        return self._memo(
            key, SizeChoice, lambda: choose_size(self._loss(), self._gauge(), target_error, self._build)
        ).size

    def scheme(self, size: int) -> Scheme:
        """The law of the coresets of `size` items. It depends on the problem and the method alone."""
        require_count(size, "size")
        problem = self.problem
        if size < problem.n_weighted:
            return self._memo(_key(self.method, self.kernel, size), Scheme, partial(self._build, int(size)))
        counts = np.sign(problem.weights_of(np.arange(problem.n_items)))
        which = "items" if counts.all() else "items of weight above 0"
        note = f"The size covers all {problem.n_weighted:,} {which}, so each is returned once, with its own weight."
        return Scheme(counts, np.flatnonzero(counts), (note,))

    def kernel_for(self, size: int) -> Kernel | None:
        """The kernel that `m_dpp` uses at this size, with its defaults filled in."""
        scheme = self.scheme(size) if self.method == "m_dpp" else None
        return scheme.kernel if isinstance(scheme, FourierScheme) else None

    def sensitivities(self) -> Sensitivities:
        """The problem's sensitivities, shared by all sizes."""
        return self._memo("sensitivities", Sensitivities, lambda: self._loss().sensitivities())

    def _loss(self) -> Loss:
        kind = _LOSSES.get(self.problem.objective, Clustering)
        return kind(self.problem, self._memo("frame", Frame, partial(kind.frame_for, self.problem)))

    def _gauge(self) -> Gauge:
        return self._memo("gauge", Gauge, lambda: Gauge.of(self._loss(), self.sensitivities().values))

    def _build(self, size: int) -> Scheme:
        problem, included = self.problem, self.problem.include
        if size <= len(included):
            raise InvalidInputError(
                f"size is {size:,} and include holds {len(included):,} items, which leaves none to stand for the "
                "others. Included items count towards the size; raise it."
            )
        ignores_objective = self.method in ("m_dpp", "iid_uniform")
        found = (
            Sensitivities(problem.weights_of(np.arange(problem.n_items))) if ignores_objective else self.sensitivities()
        )
        masses, size = found.values, size - len(included)
        if len(included):
            masses = masses.copy()
            masses[included] = 0.0
        if self.method == "projection":
            strata = None if problem.strata is None else numbered(problem.strata)
            scheme = projection_scheme(masses, size, partial(line_order, self._loss(), found.values, strata), strata)
        elif self.method == "m_dpp":
            features = problem.features if problem.rows is None else problem.features[problem.rows]
            scheme = FourierScheme.of(features, masses, size, self.kernel)
        else:
            scheme = IndependentScheme.of(np.sign(masses) if ignores_objective else masses, size)
        scheme = replace(scheme, notes=found.notes + scheme.notes)
        return scheme.including(included) if len(included) else scheme


def _key(method: Method, kernel: Kernel, size: int | None, target_error: float | None = None) -> str:
    """The key under which a sampler keeps the scheme for `size`, or the size for `target_error`."""
    return f"{method} {kernel} size={size} max_error={target_error}"


def coreset_cost(
    shape: Shape,
    size: int | None,
    target_error: float | None,
    n_samples: int,
    with_error: bool,
    method: Method,
    kernel: Kernel,
    holds: Callable[[str], bool],
    peek: Callable[[str], Any],
) -> Cost:
    """Of `CoresetSampler.sample`, after `size_for` if there is no `size`. A search announces each attempt too.

    `holds(key)` says whether the sampler's memo has a value, and `peek(key)` gives it if it is at hand, or else None.
    """
    _require_one_size(size, target_error)
    n, cost, attempts = shape.n_items, Cost(), 1
    if size is None:
        choice = peek(_key(method, kernel, None, target_error))
        size = FIRST_SIZE if choice is None else choice.size
        if choice is None:
            cost, attempts = Gauge.errors_cost(shape, min(size, n), 3 * PILOT_DRAWS), USUAL_ATTEMPTS
    size = min(size, n)
    cost += Cost(1e-4 + n_samples * (1e-5 + 2e-7 * size), 64.0 * n_samples * size)
    if with_error:
        cost += Gauge.errors_cost(shape, size, n_samples)
        cost += Cost() if holds("gauge") else Gauge.cost(shape) + shape.sensitivities_cost()
    if size == n:
        return cost
    if method == "m_dpp":
        cost += Cost(1e-3 + n_samples * draw_seconds(size, 4 * size))
    if holds(_key(method, kernel, size)):
        return cost
    if method == "m_dpp":
        return cost + FourierScheme.cost(shape, size, kernel)
    ordering = ordering_cost(shape, size) if method == "projection" else Cost()
    return cost + shape.sensitivities_cost() + Cost(attempts * ordering.seconds, ordering.bytes)


def _require_one_size(size: int | None, target_error: float | None) -> None:
    if (size is None) == (target_error is None):
        raise InvalidInputError("Send either size, or target_error to have the size chosen.")


def coreset(
    features: ArrayLike,
    size: int | None = None,
    *,
    target_error: float | None = None,
    with_error: bool = False,
    method: Method = "projection",
    kernel: Kernel | None = None,
    rng: Seed = None,
    **options: Any,
) -> Coreset:
    """A weighted sample of the rows of `features` (n, d) whose cost stands in for theirs. Exactly unbiased.

    Give `size`, or `target_error` to have it chosen. Other options, such as `objective`, `weights`, `strata` and
    `include`, are those of `CoresetProblem.of`. Costs O(n (k d + log size)). For many draws, use `CoresetSampler`.

    >>> points = np.random.default_rng(0).normal(size=(1000, 2))
    >>> coreset(points, 50, clusters=3, rng=0).indices.shape
    (50,)
    """
    _require_one_size(size, target_error)
    frame = read_frame(features)
    sampler = CoresetSampler(CoresetProblem.of(frame.features, **options), method=method, kernel=kernel)
    with_error, size = with_error or size is None, sampler.size_for(target_error or 0.0) if size is None else size
    drawn = sampler.sample(size, with_error=with_error, rng=rng)[0]
    return replace(drawn, notes=(*frame.notes, *drawn.notes))
