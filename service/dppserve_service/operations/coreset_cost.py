"""What a coreset request will cost, from the shapes alone."""

from dppserve.coresets.accuracy import MOST_ATTEMPTS, N_TRIALS, PILOT_DRAWS
from dppserve.coresets.fourier import fourier_kernel
from dppserve.kernels import Kernel
from dppserve.runtime.cost import DENSE_SECONDS, Cost
from dppserve.samplers.spectral import draw_seconds
from dppserve.spectra.decomposition import decomposition_cost
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.schemas.coreset import CoresetRequest


def drawing_cost(dataset: Dataset, request: CoresetRequest, size: int, measured: bool) -> Cost:
    """Drawing from a cached plan, and writing the answer."""
    n_drawn = float(request.n_samples) * size
    cost = Cost(1e-4 + 1e-5 * request.n_samples + 4e-7 * n_drawn, 160 * n_drawn)
    if request.objective in ("linear_regression", "logistic_regression") or size == dataset.n_items:
        cost += Cost(1e-8 * dataset.n_items, 24 * dataset.n_items)
    if request.method == "m_dpp" and size < dataset.n_items:
        cost += Cost(1e-3 + request.n_samples * draw_seconds(size, 4 * size))
    if measured:
        cost += Cost(1e-3 + 1e-7 * n_drawn + _trial_seconds(dataset, request, min(n_drawn, dataset.n_items)))
        cost += _fitting_cost(dataset, request, size, request.n_samples)
    return cost


def building_cost(dataset: Dataset, request: CoresetRequest, kernel: Kernel, size: int, measured: bool) -> Cost:
    """Sensitivities and the plan; for `target_error`, several plans."""
    n, d, clusters = float(dataset.n_items), float(dataset.dimension), _clusters(dataset, request)
    pilot = min(n, max(4096, 16 * clusters))
    cost = Cost(0.01 + n * (1e-7 + d * (1e-8 + DENSE_SECONDS * clusters)) + 2e-9 * pilot * clusters * d, 64 * n)
    cost += Cost(0, 32 * pilot * d)
    if request.objective in ("linear_regression", "logistic_regression"):
        cost += Cost(DENSE_SECONDS * d * d * (4 * n + 20 * pilot + 40 * d), 200 * d * d)
    if measured:
        cost += Cost(_trial_seconds(dataset, request, n + pilot), 8 * N_TRIALS * clusters * d)
    if request.size is None:
        cost += _fitting_cost(dataset, request, min(size, 4096), 3 * PILOT_DRAWS)
    if (request.size or 0) >= n:
        return cost
    if request.method == "m_dpp" and request.size is not None:
        rank = float(fourier_kernel(kernel, size).rank or 0)
        return (
            cost + Cost(*decomposition_cost(n, rank)) + Cost(n * rank * (3e-8 + DENSE_SECONDS * d), 8 * rank * (n + d))
        )
    if request.method == "projection":
        attempts = 1 if request.size is not None else MOST_ATTEMPTS + 1
        return cost + Cost(attempts * (0.05 + min(1.0, 2e-5 * n) + n * (5e-7 + 2e-8 * d)), 5e7 + 4096 * d)
    return cost


def _fitting_cost(dataset: Dataset, request: CoresetRequest, size: int, n_fits: int) -> Cost:
    """Fitting a model to each coreset, and costing all the data at it."""
    d, regression = dataset.dimension, request.objective in ("linear_regression", "logistic_regression")
    width = d if regression else _clusters(dataset, request)
    each = 1e-3 + 5e-5 * width + 8 * DENSE_SECONDS * (size + regression * d) * (d + 16) * (width + 8)
    passes = _trial_seconds(dataset, request, dataset.n_items) / N_TRIALS
    return Cost(n_fits * (each + passes), 40 * (size + width) * d)


def _clusters(dataset: Dataset, request: CoresetRequest) -> float:
    return float(min(request.clusters or 1, dataset.n_items))


def _trial_seconds(dataset: Dataset, request: CoresetRequest, n_rows: float) -> float:
    return DENSE_SECONDS * n_rows * N_TRIALS * (_clusters(dataset, request) * (dataset.dimension + 16) + 100)
