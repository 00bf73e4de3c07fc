"""From a dataset and a request's `kernel` to the core's items."""

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.kernel import AUTO
from dppserve.laws.items import FeatureItems, Items, MarginalItems, MatrixItems
from dppserve.runtime.cost import Cost
from dppserve.runtime.memo import Memo
from dppserve.spectra.decomposition import decomposition_cost
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.memos import CacheMemo
from dppserve_service.schemas.base import KernelSpec

_FREE = Cost()
_ITEMS_OF_KIND = {"features": FeatureItems, "kernel_matrix": MatrixItems, "marginal_kernel": MarginalItems}


def asked_kernel(dataset: Dataset, spec: KernelSpec | None) -> Kernel | None:
    """The request's kernel, with every default but the bandwidth. None for data that is a matrix."""
    kernel = AUTO if spec is None else spec.to_kernel()
    if dataset.kind == "features":
        return kernel.for_dimension(dataset.dimension)
    if dataset.kind == "graph":
        raise InvalidInputError("This call needs features or a matrix; for a graph use /v1/graph/sample.")
    if kernel != AUTO:
        raise InvalidInputError(f"kernel applies to features, but the data is a {dataset.kind}; leave kernel out.")
    return None


def items_of(context: Context, dataset: Dataset, spec: KernelSpec | None, memo: Memo | None = None) -> Items:
    """All the dataset's items. Results on them go to `memo`, by default the cache. Computes nothing."""
    kernel, memo = asked_kernel(dataset, spec), memo or CacheMemo(context.cache, dataset)
    return _ITEMS_OF_KIND[dataset.kind](dataset, memo, memo, kernel)


def similarity_of(context: Context, dataset: Dataset, spec: KernelSpec | None) -> Similarity:
    """S among all items, with the kernel's defaults resolved."""
    return items_of(context, dataset, spec).similarity()


def similarity_cost(context: Context, dataset: Dataset, spec: KernelSpec | None, n_rows: int) -> Cost:
    """What `similarity_of` costs for this many rows."""
    kernel, n, d = asked_kernel(dataset, spec), dataset.n_items, dataset.dimension
    if kernel is None:
        known = dataset.stored and context.cache.holds(dataset, "repair")
        return _FREE if known else Cost(*decomposition_cost(n, n)) if n > 30 else Cost(5e-4)
    cost = _FREE
    if kernel.lacks_bandwidth and not (dataset.stored and context.cache.holds(dataset, f"{kernel}/resolved")):
        cost = Cost(min(n, 1000) ** 2 * (1e-8 + 1e-10 * d), 8 * min(n, 1000) * (d + 2000))
    if kernel.type in ("jaccard", "polynomial"):
        cost += Cost(n_rows * d * 2e-9 * (1 + (kernel.degree or 0)))
    if kernel.rank is not None:
        rank = float(kernel.rank if kernel.approximation == "fourier" else min(kernel.rank, n))
        pool = min(max(1000.0, 3 * rank), n) if kernel.approximation == "nystrom" else 0.0
        seconds = (n_rows + 300) * rank * (3e-8 + 1e-10 * (d + min(rank, pool))) + pool**2 * (3e-8 + 1e-10 * (d + pool))
        cost += Cost(seconds, 8 * rank * (n_rows + 2 * d) + 24 * pool**2)
    return cost
