"""An approximate basis of the lowest eigenvectors from random signals and products with the adjacency matrix.

Low-pass filtering random signals is from Tremblay, Amblard and Barthelmé, "Graph sampling with determinantal
processes" (2017). Here the signals are orthogonalised between a few filters, and their smoothness sets each cut-off.
"""

import numpy as np

from dppserve.graphs.laplacian import Laplacian, LowPass
from dppserve.runtime.arrays import Floats
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import DENSE_SECONDS, EIGH_SECONDS, SPARSE_SECONDS

_PANEL = 32
_ROWS_AT_ONCE = 8192
# Single precision keeps three digits of the weakest signal at this gain.
_GAIN = 1e4
_MAX_PASSES = 8
_FILTER_SECONDS = 12.0
_DEGREES = (50, 2000)


def filtered_basis_cost(n_nodes: int, n_edges: int, size: int) -> tuple[float, float]:
    """The most seconds and bytes that `filtered_basis` takes."""
    width, entries = _width(n_nodes, size), n_nodes + 2 * n_edges
    filtering = _total_degree(entries, width) * _product_seconds(entries, width)
    orthogonalising = 3.0 * n_nodes * width**2 * DENSE_SECONDS + 2.0 * width**3 * EIGH_SECONDS
    return filtering + 4 * orthogonalising, 4.0 * n_nodes * (width + 2 * size + 4 * _PANEL) + 60.0 * entries


def filtered_basis(laplacian: Laplacian, size: int) -> tuple[Floats, str]:
    """Orthonormal vectors (n, size) near the span of the lowest eigenvectors, and a note on how near.

    Time is O(degree · edges · size + n · size²) and memory O(edges + n · size). The null space is exact.
    """
    n, n_components = laplacian.n_nodes, laplacian.graph.n_components
    count = size - n_components
    width = _width(n - n_components, count)
    signals = np.random.default_rng(0).standard_normal((n, width), dtype=np.float32)
    edge, total = laplacian.bound(n_components + width), np.inf
    allowed = left = _total_degree(laplacian.matrix.nnz, width)
    for _ in range(_MAX_PASSES):
        low_pass = LowPass(laplacian, max(edge, 1e-7 * laplacian.ceiling), _GAIN, left, np.float32)
        for begin in range(0, width, _PANEL):
            report("filtering random signals", (allowed - left) * width + low_pass.degree * begin, allowed * width)
            signals[:, begin : begin + _PANEL] = low_pass(signals[:, begin : begin + _PANEL])
        left -= low_pass.degree
        frequencies = _sort_by_smoothness(laplacian, signals)
        edge, total, before = float(frequencies[-1]), float(frequencies[:count].sum()), total
        if left < allowed / 10 or total > 0.999 * before:
            break

    basis = np.empty((n, size))
    basis[:, :n_components], basis[:, n_components:] = laplacian.null_space.toarray(), signals[:, :count]
    del signals
    _rotate(basis, np.linalg.inv(np.linalg.cholesky(basis.T @ basis)).T)
    roughest = basis[:, -1]
    frequency = float(roughest @ (laplacian.matrix @ roughest))
    residual = float(np.linalg.norm(laplacian.matrix @ roughest - frequency * roughest))
    return basis, (
        f"The eigenvectors are approximated by {width:,} random signals under polynomial filters of total degree "
        f"{allowed - left:,}. The roughest one kept has frequency {frequency * laplacian.unit:.3g}, an upper bound on "
        f"eigenvalue number {size:,}, and residual {residual * laplacian.unit:.2g}."
    )


def _width(n_nodes: int, count: int) -> int:
    """A few signals more than are kept, in whole vector registers."""
    return min(n_nodes, -(-(count + 8) // _PANEL) * _PANEL)


def _product_seconds(entries: int, width: int) -> float:
    return entries * max(width, _PANEL) * SPARSE_SECONDS / 2


def _total_degree(entries: int, width: int) -> int:
    return int(np.clip(_FILTER_SECONDS / _product_seconds(entries, width), *_DEGREES))


def _sort_by_smoothness(laplacian: Laplacian, signals: Floats) -> Floats:
    """Turn `signals` into the orthonormal Ritz vectors of their span less the null space; return their frequencies."""
    n, width = signals.shape
    matrix, null_space = laplacian.matrix.astype(np.float32), laplacian.null_space
    blocks = [slice(begin, begin + _ROWS_AT_ONCE) for begin in range(0, n, _ROWS_AT_ONCE)]
    constant = sum(null_space[rows].T @ signals[rows] for rows in blocks)
    gram, energy = np.zeros((width, width)), np.zeros((width, width))
    for rows in blocks:
        signals[rows] -= null_space[rows] @ constant
    for rows in blocks:
        block = signals[rows].astype(np.float64)
        gram += block.T @ block
        energy += block.T @ (matrix[rows] @ signals)
    lengths, axes = np.linalg.eigh(gram)
    whitening = axes / np.sqrt(np.maximum(lengths, 1e-15 * lengths[-1]))
    frequencies, mixes = np.linalg.eigh(whitening.T @ (energy + energy.T) @ whitening / 2)
    _rotate(signals, whitening @ mixes)
    return frequencies


def _rotate(signals: Floats, rotation: Floats) -> None:
    for begin in range(0, len(signals), _ROWS_AT_ONCE):
        signals[begin : begin + _ROWS_AT_ONCE] = signals[begin : begin + _ROWS_AT_ONCE] @ rotation
