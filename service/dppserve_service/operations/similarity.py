"""From a dataset and a request's `kernel` to a similarity."""

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity, fixed_sample
from dppserve.kernels.kernel import AUTO
from dppserve.kernels.matrices import MatrixRepair, repair_matrix
from dppserve.runtime.arrays import Indices
from dppserve.runtime.cost import Cost
from dppserve.runtime.memo import Memo, forgetful
from dppserve.spectra.decomposition import decomposition_cost
from dppserve.spectra.marginal import marginal_spectrum, similarity_of_spectrum
from dppserve.spectra.spectrum import Spectrum
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.memos import CacheMemo
from dppserve_service.schemas.base import KernelSpec

_FREE = Cost()
# With inline data this small, the median distance is quicker to compute than to look up.
_FEW_NUMBERS = 2000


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


def resolved_kernel(memo: Memo, dataset: Dataset, kernel: Kernel | None) -> Kernel | None:
    """`kernel` with its default bandwidth, which is the whole dataset's whatever the candidates."""
    if kernel is None or not kernel.lacks_bandwidth:
        return kernel

    def resolve() -> Kernel:
        values, positions = dataset.gather(fixed_sample(dataset.n_items))
        return kernel.resolved(values[positions])

    few = not dataset.stored and dataset.n_items * (dataset.dimension + 20) < _FEW_NUMBERS
    return (forgetful if few else memo)(f"{kernel}/resolved", Kernel, resolve)


def similarity_under(memo: Memo, dataset: Dataset, kernel: Kernel | None, rows: Indices | None) -> Similarity:
    """S among `rows` (default: all) under a resolved kernel."""
    if kernel is None:
        if dataset.kind == "marginal_kernel":
            whole = similarity_of_spectrum(spectrum_of_marginal(memo, dataset))
        else:
            repair = memo("repair", MatrixRepair, lambda: repair_matrix(dataset.values))
            whole = Similarity.of_checked_matrix(dataset.values, repair)
        return whole if rows is None else whole.take(rows)
    if rows is None or kernel.approximation is not None:
        return Similarity.of_checked_features(dataset.values, kernel, rows)
    values, positions = dataset.gather(rows)
    return Similarity.of_checked_features(values, kernel, positions)


def spectrum_of_marginal(memo: Memo, dataset: Dataset) -> Spectrum:
    return memo("marginal", Spectrum, lambda: marginal_spectrum(dataset.values))


def similarity_of(
    context: Context, dataset: Dataset, spec: KernelSpec | None, rows: Indices | None = None
) -> Similarity:
    """S among `rows` (default: all), with the kernel's defaults resolved."""
    memo = CacheMemo(context.cache, dataset)
    if dataset.kind == "marginal_kernel" and spectrum_of_marginal(memo, dataset).n_certain:
        raise InvalidInputError("This call needs L, which a marginal_kernel with an eigenvalue of 1 does not have.")
    return similarity_under(memo, dataset, resolved_kernel(memo, dataset, asked_kernel(dataset, spec)), rows)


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
