"""A band-limited signal from its values at a few nodes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.graphs.band import Band
from dppserve.graphs.graph import MAX_NODES, positions_among
from dppserve.runtime.arrays import Floats, as_indices, as_vector
from dppserve.runtime.cost import Cost

# Singular values of rows of orthonormal eigenvectors below this are within the eigenvectors' own error.
_UNSEEN = 1e-10
_LARGE_NOISE_GAIN = 2.0


@dataclass(frozen=True)
class Reconstruction:
    """`values[i]` belongs to `band.nodes[i]`. `exact` says that the measurements determine them.

    Independent noise of deviation s on the measurements gives a root-mean-square error of s · `noise_gain`.
    """

    values: Floats
    noise_gain: float
    exact: bool
    notes: tuple[str, ...]


def reconstruct(band: Band, nodes: ArrayLike, values: ArrayLike) -> Reconstruction:
    """The signal in `band` nearest, in least squares, to `values` at `nodes`. Costs O(n r + nodes · r²) for r vectors.

    A node may be measured several times. Where several signals fit equally well, this is the one with the least energy
    in the eigenvectors tied at the cut, and then the least in all.
    """
    measured = as_indices(nodes, "nodes", MAX_NODES)
    measurements = as_vector(values, "values", len(measured))
    positions = positions_among(band.nodes, measured)
    if (positions < 0).any():
        raise InvalidInputError(f"nodes holds {measured[positions.argmin()]}, which is not in the graph in use.")
    vectors = band.spectrum.vectors
    rows = vectors[positions]
    certain, tied = rows[:, : band.spectrum.n_certain], rows[:, band.spectrum.n_certain :]

    fit_certain, seen_certain = _pseudo_inverse(certain)
    fit_tied, seen_tied = _pseudo_inverse(tied - certain @ (fit_certain @ tied))
    fit = np.vstack([fit_certain - (fit_certain @ tied) @ fit_tied, fit_tied])

    scale = float(np.abs(measurements).max(initial=0.0)) or 1.0
    signal = vectors @ (fit @ (measurements / scale))
    if float(np.abs(signal).max()) * scale == np.inf:
        raise InvalidInputError(f"values reach {scale:g}, and the signal through them overflows; scale them down.")
    unseen, notes = vectors.shape[1] - seen_certain - seen_tied, band.notes
    if unseen:
        notes += (
            f"These nodes leave {unseen:,} of the band's {vectors.shape[1]:,} dimensions undetermined; those are set "
            "to 0. Measure more nodes, take them from a spectral sample, or lower the bandwidth.",
        )
    noise_gain = float(np.linalg.norm(fit) / np.sqrt(len(vectors)))
    if noise_gain > _LARGE_NOISE_GAIN:
        notes += (
            f"noise_gain is {noise_gain:.3g}: any noise in the values, or any part of them outside the band, comes out "
            "that many times larger. Send a bandwidth of about half the distinct nodes, or measure more nodes.",
        )
    return Reconstruction(signal * scale, noise_gain, band.exact and not unseen, notes)


def reconstruction_cost(n_nodes: int, bandwidth: int, n_measured: int) -> Cost:
    """Of `reconstruct`."""
    seconds = 3e-4 + n_nodes * (5e-8 + 1e-9 * bandwidth) + 1e-9 * n_measured * bandwidth**2
    return Cost(seconds, 40 * n_nodes + 48 * n_measured * bandwidth)


def _pseudo_inverse(rows: Floats) -> tuple[Floats, int]:
    """The pseudo-inverse of `rows`, and their rank."""
    left, singular, right = np.linalg.svd(rows, full_matrices=False)
    rank = int((singular > _UNSEEN).sum())
    return (right[:rank].T / singular[:rank]) @ left[:, :rank].T, rank
