"""Other libraries doing the same jobs, keeping between requests whatever they can."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np
from dppy.finite_dpps import FiniteDPP
from pygsp import graphs
from pyversity import diversify
from scipy import sparse
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import KMeans
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import laplacian_kernel, pairwise_distances_argmin, rbf_kernel
from sklearn.preprocessing import PolynomialFeatures

from benchmarks.dppy_peer import dppy_of, draw, unit_length
from benchmarks.survey.inputs import Fields

Solve = Callable[[Fields], object]


def _jaccard(rows: np.ndarray, _: float) -> np.ndarray:
    sums, distances = np.add.outer(*[rows.sum(axis=1)] * 2), cdist(rows, rows, "cityblock")
    return (sums - distances) / (sums + distances)


# Each takes the rows and the bandwidth.
_FACTORS = {
    "cosine": lambda rows, _: unit_length(rows),
    "linear": lambda rows, _: rows,
    "polynomial": lambda rows, _: PolynomialFeatures(2).fit_transform(rows),
    "fourier": lambda rows, width: RBFSampler(gamma=0.5 / width**2, n_components=256).fit_transform(rows),
    "nystrom": lambda rows, width: Nystroem(gamma=0.5 / width**2, n_components=256).fit_transform(rows),
}
_MATRICES = {
    "gaussian": lambda rows, width: rbf_kernel(rows, gamma=0.5 / width**2),
    "laplacian": lambda rows, width: laplacian_kernel(rows, gamma=1 / width),
    "matern32": lambda rows, width: Matern(width, nu=1.5)(rows),
    "matern52": lambda rows, width: Matern(width, nu=2.5)(rows),
    "jaccard": _jaccard,
}


def _kernel(fields: Fields) -> tuple[np.ndarray, bool]:
    """L, or a factor of it; and whether it is a factor."""
    if "kernel_matrix" in fields:
        return fields["kernel_matrix"].astype(np.float64, copy=False), False
    rows, kernel = fields["features"].astype(np.float64), fields.get("kernel", {})
    name = kernel.get("approximation") or kernel.get("type", "cosine")
    width = 1.0
    if name not in ("cosine", "linear", "polynomial", "jaccard"):
        width = np.median(pdist(rows[:1000], "cityblock" if name == "laplacian" else "euclidean"))
    return (_FACTORS | _MATRICES)[name](rows, width), name in _FACTORS


def _conditioned(rows: np.ndarray, fields: Fields) -> np.ndarray:
    """A factor of L for this request. DPPy has no scores and no conditioning, so its users do this."""
    rows = rows[fields["candidates"]] if "candidates" in fields else rows
    if "scores" in fields:
        scores, diversity = fields["scores"], fields.get("diversity", 0.2)
        logits = (scores - scores.mean()) / scores.std() * (1 - diversity) / (2 * diversity)
        rows = rows * np.exp(logits - logits.max() * ("size" in fields))[:, None]
    if "include" in fields:
        rows = rows @ np.linalg.svd(rows[fields["include"]])[2][len(fields["include"]) :].T
    return np.delete(rows, fields["exclude"], axis=0) if "exclude" in fields else rows


def dppy(fixed: Fields) -> Solve:
    kernel = cache(lambda: _kernel(fixed))

    @cache
    def kept() -> FiniteDPP:
        if "marginal_kernel" in fixed:
            return FiniteDPP("correlation", K=fixed["marginal_kernel"])
        values, is_factor = kernel()
        return dppy_of(values) if is_factor else FiniteDPP("likelihood", L=values)

    def solve(request: Fields) -> object:
        fields = fixed | request
        dpp = dppy_of(_conditioned(kernel()[0], fields)) if request.keys() - {"size"} else kept()
        if fields.get("method") == "mcmc":
            return dpp.sample_mcmc_k_dpp(fields["size"], nb_iter=fields["steps"])
        if "size" not in fields:
            return dpp.sample_exact()
        size = fields["size"] - len(fields.get("include", ()))
        return [draw(dpp, size) for _ in range(fields.get("n_samples", 1))]

    def solve_or_give_up(request: Fields) -> None:
        """Steep scores can defeat DPPy's checks; the time spent until then is what is counted."""
        with suppress(*[ValueError] if "scores" in request else []):
            solve(request)

    return solve_or_give_up


def dppy_projection(fixed: Fields) -> Solve:
    """DPPy's m-DPP overflows at large sizes, so it draws only the second phase, on the top eigenvectors."""
    vectors = cache(lambda: np.linalg.eigh(fixed["kernel_matrix"])[1])
    kept = cache(lambda m: FiniteDPP("correlation", projection=True, K_eig_dec=(np.ones(m), vectors()[:, -m:].copy())))
    return lambda request: kept(request["size"]).sample_exact()


def _pyversity_list(rows: np.ndarray, query: Fields) -> object:
    """It has no `coverage`, so its DPP stands in. Its users search for themselves, here by one matrix product."""
    if "query" in query:
        cosines = rows @ query["query"]
        best = np.argpartition(-cosines, 200)[:200]
        query = query | {"candidates": best, "scores": cosines[best]}
    rows = rows[query["candidates"]] if "candidates" in query else rows
    strategy = "mmr" if query.get("strategy") == "mmr" else "dpp"
    return diversify(
        rows, query.get("scores", np.ones(len(rows))), query["size"], strategy, query.get("diversity", 0.5)
    )


def pyversity(fixed: Fields) -> Solve:
    units = cache(lambda: unit_length(fixed["features"]).astype(np.float32))

    def solve(request: Fields) -> object:
        rows = units() if "query" in request else fixed["features"]
        return [_pyversity_list(rows, fixed | query) for query in request.get("queries", [request])]

    return solve


def pyversity_grid(fixed: Fields) -> Solve:
    """The lists of 15 settings for each query, without measuring them."""
    grid = [
        {"strategy": name, "diversity": d} for name in ("dpp", "coverage", "mmr") for d in (0.1, 0.3, 0.5, 0.7, 0.9)
    ]
    return lambda request: [
        _pyversity_list(fixed["features"], fixed | query | setting) for query in request["queries"] for setting in grid
    ]


def nearest_to_centres(fixed: Fields) -> Solve:
    rows = fixed["features"]
    return lambda _: pairwise_distances_argmin(KMeans(fixed["size"]).fit(rows).cluster_centers_, rows)


def all_pairs(fixed: Fields) -> Solve:
    """Drops each row that is close to an earlier one, by blocks of cosines in float32."""

    def solve(_: Fields) -> object:
        rows = fixed["features"] / np.linalg.norm(fixed["features"], axis=1, keepdims=True)
        blocks = (
            (start, rows[start : start + 512] @ rows[: start + 512].T > 0.95) for start in range(0, len(rows), 512)
        )
        return np.concatenate([close.argmax(axis=1) >= start + np.arange(len(close)) for start, close in blocks])

    return solve


def scikit_learn(fixed: Fields) -> Solve:
    """One fit on all the data, which is what a coreset saves."""
    if fixed.get("objective") == "logistic_regression":
        return lambda request: LogisticRegression().fit(fixed["features"], request["targets"])
    return lambda _: KMeans(fixed["clusters"]).fit(fixed["features"])


def pygsp(fixed: Fields) -> Solve:
    """PyGSP's partial Fourier basis; then DPPy for a sample, or least squares for a signal."""
    size = fixed.get("size") or fixed["bandwidth"]

    @cache
    def basis() -> np.ndarray:
        ends = fixed["graph"]["sources"], fixed["graph"]["targets"]
        half = sparse.csr_matrix((np.ones(len(ends[0])), ends), shape=(ends[1].max() + 1,) * 2)
        graph = graphs.Graph(half + half.T)
        graph.compute_fourier_basis(n_eigenvectors=size)
        return graph.U

    if "bandwidth" in fixed:
        return lambda request: basis() @ np.linalg.lstsq(basis()[request["nodes"]], request["values"])[0]
    dpp = cache(lambda: FiniteDPP("correlation", projection=True, K_eig_dec=(np.ones(size), basis())))
    return lambda _: dpp().sample_exact()


# What a user would write in place of each command. FILE is the same file that dppserve reads.
_READ = "import sys, numpy as np; table = np.loadtxt(sys.argv[1], delimiter=',', skiprows=1)\n"
SCRIPTS = {
    "m-dpp/sample": _READ + "from dppy.finite_dpps import FiniteDPP\n"
    "table /= np.linalg.norm(table, axis=1, keepdims=True)\n"
    "print(FiniteDPP('likelihood', L_gram_factor=table.T).sample_exact_k_dpp({size}))",
    "rerank": _READ + "from pyversity import diversify\nprint(diversify(table[:, :-1], table[:, -1], {size}).indices)",
    "coreset": _READ + "from sklearn.cluster import KMeans\nprint(KMeans({clusters}).fit(table).inertia_)",
    "select": _READ + "from sklearn.cluster import KMeans\nprint(KMeans({size}).fit_transform(table).argmin(axis=0))",
    "deduplicate": _READ + "table = (table / np.linalg.norm(table, axis=1, keepdims=True)).astype(np.float32)\n"
    "for i in range(0, len(table), 512): print((table[i : i + 512] @ table[: i + 512].T > 0.95).argmax(axis=1))",
    "graph/sample": _READ
    + "from dppy.finite_dpps import FiniteDPP; from pygsp import graphs; from scipy import sparse\n"
    "half = sparse.csr_matrix((np.ones(len(table)), table.T.astype(int)), shape=(int(table.max()) + 1,) * 2)\n"
    "graph = graphs.Graph(half + half.T); graph.compute_fourier_basis(n_eigenvectors={size})\n"
    "print(FiniteDPP('correlation', projection=True, K_eig_dec=(np.ones({size}), graph.U)).sample_exact())",
}
