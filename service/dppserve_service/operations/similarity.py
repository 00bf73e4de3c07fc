"""From a dataset and a request's `kernel` to the core's items."""

from dppserve.errors import InvalidInputError
from dppserve.kernels import AUTO, Kernel, kernel_for_table
from dppserve.laws import FeatureItems, Items, MarginalItems, MatrixItems
from dppserve.runtime import Memo
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.memos import CacheMemo
from dppserve_service.schemas.base import KernelSpec

_ITEMS_OF_KIND = {"features": FeatureItems, "kernel_matrix": MatrixItems, "marginal_kernel": MarginalItems}


def _asked_kernel(dataset: Dataset, spec: KernelSpec | None) -> Kernel | None:
    """The request's kernel, with every default but the bandwidth. None for data that is a matrix."""
    kernel = AUTO if spec is None else spec.to_kernel()
    if dataset.kind == "features":
        if dataset.reading is not None and kernel.type == "auto":
            kernel = kernel_for_table(kernel, dataset.reading.get("columns") or ())
        return kernel.for_dimension(dataset.dimension)
    if dataset.kind == "graph":
        raise InvalidInputError("This call needs features or a matrix; for a graph use /v1/graph/sample.")
    if kernel != AUTO:
        raise InvalidInputError(f"kernel applies to features, but the data is a {dataset.kind}; leave kernel out.")
    return None


def items_of(context: Context, dataset: Dataset, spec: KernelSpec | None, memo: Memo | None = None) -> Items:
    """All the dataset's items. Results on them go to `memo`, by default the cache. Computes nothing."""
    kernel, memo = _asked_kernel(dataset, spec), memo or CacheMemo(context.cache, dataset)
    return _ITEMS_OF_KIND[dataset.kind](dataset, memo, memo, kernel)
