"""The band of a graph's smoothest signals, exact or from filtered random signals, as a spectrum to sample from."""

from dataclasses import dataclass

import numpy as np

from dppserve.graphs.eigenvectors import eigenvectors_cost, lowest_eigenvectors
from dppserve.graphs.graph import Graph, positions_among
from dppserve.graphs.lanczos import TIE
from dppserve.graphs.laplacian import Laplacian, LaplacianKind, LowPass
from dppserve.runtime.arrays import Floats, Indices, Seed
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import DENSE_SECONDS, EIGH_SECONDS, SPARSE_SECONDS, Cost, workspace_budget
from dppserve.samplers.spectral import Ensemble, draw_seconds
from dppserve.spectra.spectrum import Spectrum

EIGENVECTOR_ADVICE = 'Methods "polynomial" and "forest" sample without eigenvectors.'
# Signals are filtered this many at a time.
_PANEL = 32
_ROWS_AT_ONCE = 8192
# Single precision keeps three digits of the weakest signal at this gain.
_GAIN = 1e4
_MAX_PASSES = 8
# The filters' total degree is what this many modelled seconds allow, within these bounds.
_FILTER_SECONDS, _DEGREES = 12.0, (50, 2000)


@dataclass(frozen=True)
class Band:
    """The `size` lowest eigenvectors of a Laplacian; row i of `spectrum` is node `nodes[i]`.

    The first `spectrum.n_certain` lie below the cut. Any others are tied there; a sample takes a random part.
    `eigenvalues` rise, and are None for a band of filtered signals.

    >>> band = Band.of_graph(Graph.of_edges(range(99), range(1, 100)), 10)
    >>> [len(nodes) for nodes in band.sample(2, rng=0)]
    [10, 10]
    """

    spectrum: Spectrum
    nodes: Indices
    size: int
    eigenvalues: Floats | None
    exact: bool
    notes: tuple[str, ...]

    @classmethod
    def of_graph(cls, graph: Graph, size: int, *, laplacian: LaplacianKind = "combinatorial") -> "Band":
        """The exact band. Memory is O(n · size) plus the sparse factors, if the graph has such."""
        graph.require_size(size)
        operator = Laplacian(graph, laplacian)
        values, vectors = lowest_eigenvectors(operator, size, workspace_budget(EIGENVECTOR_ADVICE))
        n_certain, notes = size, graph.notes
        if len(values) > size:
            n_certain = max(graph.n_components, int((values < values[size - 1] * (1 - TIE)).sum()))
            notes += (
                f"Eigenvalues {n_certain + 1} to {len(values)} are tied at the cut, so their eigenvectors are treated "
                f"alike. The nearest sizes without a tie are {n_certain} and {len(values)}.",
            )
        with np.errstate(over="ignore"):
            eigenvalues = np.maximum(values, 0) * operator.unit
        log_values = np.where(np.arange(len(values)) < n_certain, np.inf, 0.0)
        return cls(Spectrum.of_eigenvectors(vectors, log_values), graph.nodes, size, eigenvalues, True, notes)

    @classmethod
    def of_filtered_signals(cls, graph: Graph, size: int, *, laplacian: LaplacianKind = "combinatorial") -> "Band":
        """An approximate band from products with the adjacency matrix alone. Memory is O(edges + n · size)."""
        graph.require_size(size)
        operator, exact, notes = Laplacian(graph, laplacian), size == graph.n_components, graph.notes
        if exact:
            vectors = operator.null_space.T
        else:
            vectors, note = _filtered_basis(operator, size)
            notes += (note,)
        return cls(Spectrum.of_eigenvectors(vectors, np.full(size, np.inf)), graph.nodes, size, None, exact, notes)

    @staticmethod
    def cost(n_nodes: int, n_edges: int, size: int, *, filtered: bool) -> Cost:
        """Of `of_graph`, or of `of_filtered_signals`."""
        return _filtered_basis_cost(n_nodes, n_edges, size) if filtered else eigenvectors_cost(n_nodes, size)

    @staticmethod
    def sample_cost(size: int, n_samples: int, *, with_probabilities: bool) -> Cost:
        """Of `sample`, and of the samples' probabilities."""
        each = draw_seconds(size, size) + with_probabilities * (2e-4 + 2e-10 * size**3)
        return Cost(n_samples * each, n_samples * (400 + 40 * size) + 32 * size**2)

    @staticmethod
    def probabilities_cost(n_nodes: int, size: int, subset_sizes: list[int] | None) -> Cost:
        """Of `inclusion_probabilities`."""
        if subset_sizes is None:
            return Cost(n_nodes * (1e-7 + 2e-9 * size), 40 * n_nodes)
        return Cost(sum(5e-4 + 2e-8 * size * min(length, size) ** 2 for length in subset_sizes))

    def inclusion_probabilities(self, n_nodes: int, subsets: list[Indices] | None = None) -> Floats:
        """The chance that a sample holds each of `n_nodes` nodes, or all of each subset; 0 outside `nodes`."""
        if subsets is None:
            probabilities = np.zeros(n_nodes)
            probabilities[self.nodes] = self.ensemble.inclusion_probabilities()
            return probabilities
        places = [positions_among(self.nodes, np.unique(subset)) for subset in subsets]
        inside = self.ensemble.subset_probabilities([own[own >= 0] for own in places])
        return inside * np.array([(own >= 0).all() for own in places])

    @property
    def ensemble(self) -> Ensemble:
        """The law of the samples, over positions in `nodes`."""
        return Ensemble(self.spectrum, size=self.size)

    def sample(self, n_samples: int = 1, *, rng: Seed = None) -> list[Indices]:
        """Each sample's `size` nodes, ascending: the projection DPP on the band."""
        return [self.nodes[positions] for positions in self.ensemble.sample(n_samples, rng=rng)]


def _filtered_basis_cost(n_nodes: int, n_edges: int, size: int) -> Cost:
    """The most that `_filtered_basis` takes."""
    width, entries = _width(n_nodes, size), n_nodes + 2 * n_edges
    filtering = _total_degree(entries, width) * _product_seconds(entries, width)
    orthogonalising = 3.0 * n_nodes * width**2 * DENSE_SECONDS + 2.0 * width**3 * EIGH_SECONDS
    return Cost(filtering + 4 * orthogonalising, 4.0 * n_nodes * (width + 2 * size + 4 * _PANEL) + 60.0 * entries)


def _filtered_basis(laplacian: Laplacian, size: int) -> tuple[Floats, str]:
    """Orthonormal vectors (n, size) near the span of the lowest eigenvectors, and a note on how near.

    Random signals pass through low-pass filters, as in Tremblay, Amblard and Barthelmé, "Graph sampling with
    determinantal processes" (2017). Between filters they are orthogonalised, and their smoothness sets each cut-off.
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
    basis[:, :n_components], basis[:, n_components:] = laplacian.null_space.T, signals[:, :count]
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
    matrix, null_space, blocks = laplacian.matrix.astype(np.float32), laplacian.null_space, _row_blocks(signals)
    constant = sum(null_space[:, rows] @ signals[rows] for rows in blocks)
    gram, energy = np.zeros((2, signals.shape[1], signals.shape[1]))
    for rows in blocks:
        signals[rows] -= null_space[:, rows].T @ constant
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
    for rows in _row_blocks(signals):
        signals[rows] = signals[rows] @ rotation


def _row_blocks(signals: Floats) -> list[slice]:
    """Working on these one by one, no step copies all the signals."""
    return [slice(begin, begin + _ROWS_AT_ONCE) for begin in range(0, len(signals), _ROWS_AT_ONCE)]
