"""The items that a law is about: rows of features, of a matrix or of a marginal kernel, each with a quality.

Nothing is read until it is needed, so a cached spectrum is served without touching the data.
"""

import math
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.approximations import approximation_cost
from dppserve.kernels.conditions import NO_ITEMS
from dppserve.kernels.kernel import median_cost
from dppserve.kernels.matrices import MatrixRepair, repair_cost, repair_matrix
from dppserve.runtime.arrays import Floats, Indices, fixed_sample
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.memo import Memo, cached_property, forgetful
from dppserve.samplers.sequential import Factorised
from dppserve.spectra.decomposition import decompose, decomposition_cost
from dppserve.spectra.determinants import Sets, log_dets, log_dets_of_spectrum
from dppserve.spectra.marginal import marginal_spectrum, marginal_triangle, reweighted, similarity_of_spectrum
from dppserve.spectra.spectrum import Spectrum

# Up to this many items, a pass over their qualities is quicker than looking its result up in a memo.
QUICKLY_READ = 4096
# The same for the median distance, in numbers of the data.
_QUICKLY_MEASURED = 2000
# These kernels read every row to check that it is in their domain.
_CHECKED_TYPES = ("jaccard", "polynomial")


class Data(Protocol):
    """Checked rows that never change. Row -1 is a missing item, which is unlike every other."""

    n_items: int
    dimension: int

    @property
    def values(self) -> Floats:
        """All the rows."""

    def gather(self, rows: Indices) -> tuple[Floats, Indices]:
        """An array and positions, with `array[positions[i]]` the values of `rows[i]`."""

    def quality(self, rows: Indices | None = None) -> Floats | None:
        """The quality of `rows` (default: all), or None if the data has none."""


@dataclass(frozen=True)
class Live:
    """The positions of the items whose quality is above 0; None if that is all of them."""

    positions: Indices | None


@dataclass(eq=False)
class Items:
    """Some `rows` of the `data` (None: all), with L_ij = q_i S_ij q_j. A subclass says what S is.

    q is the data's quality times exp(`log_factors`), which come from one query's scores. `kernel` has every default but
    the bandwidth, and is None for a matrix. `data_memo` keeps results on all the data, `memo` those on these items.
    """

    data: Data
    data_memo: Memo
    memo: Memo
    kernel: Kernel | None = None
    rows: Indices | None = None
    log_factors: Floats | None = None

    is_marginal = False

    def of_query(self, rows: Indices | None, log_factors: Floats | None, memo: Memo) -> Self:
        """Other items of the same data. With `log_factors` their results serve one query, so `memo` is not used."""
        memo = memo if log_factors is None else forgetful
        return type(self)(self.data, self.data_memo, memo, self.kernel, rows, log_factors)

    @property
    def n_items(self) -> int:
        """n."""
        return self.data.n_items if self.rows is None else len(self.rows)

    @property
    def dimension(self) -> int:
        """The length of a row of the data."""
        return self.data.dimension

    @property
    def one_off(self) -> bool:
        """Whether the qualities serve one query, so that a decomposition will not be used again."""
        return self.log_factors is not None

    @property
    def rank_bound(self) -> float:
        """The number of explicit features; infinite if the kernel has none."""
        return math.inf if self.kernel is None else self.kernel.feature_count(self.dimension)

    @property
    def default_bandwidth(self) -> bool:
        """Whether the kernel has a bandwidth that the user did not choose."""
        return self.kernel is not None and self.kernel.lacks_bandwidth

    @cached_property
    def resolved_kernel(self) -> Kernel | None:
        """`kernel` with its default bandwidth, which is that of the whole data."""
        data, kernel = self.data, self.kernel
        if kernel is None or not kernel.lacks_bandwidth:
            return kernel

        def resolve() -> Kernel:
            announce("Finding the default bandwidth", median_cost(data.n_items, data.dimension))
            values, positions = data.gather(fixed_sample(data.n_items))
            return kernel.resolved(values[positions])

        memo = self.data_memo if data.n_items * (data.dimension + 20) > _QUICKLY_MEASURED else forgetful
        return memo(f"{kernel}/resolved", Kernel, resolve)

    def rows_at(self, positions: Indices | None) -> Indices | None:
        """The rows of the items at `positions`. None stands for all, in both."""
        return self.rows if positions is None else positions if self.rows is None else self.rows[positions]

    def similarity(self, positions: Indices | None = None, kernel: Kernel | None = None) -> Similarity:
        """S among `positions` (default: all), under `kernel` (default: the `resolved_kernel`)."""
        raise NotImplementedError

    def similarity_cost(self, n_rows: int | None = None) -> Cost:
        """What `similarity` costs for so many items (default: all), before any entry is read."""
        raise NotImplementedError

    def log_quality(self, positions: Indices | None = None) -> Floats | None:
        """log q at `positions` (default: all), or None if every q is 1."""
        quality, factors = self.data.quality(self.rows_at(positions)), self.log_factors
        factors = factors if factors is None or positions is None else factors[positions]
        if quality is None:
            return factors
        with np.errstate(divide="ignore"):
            return np.log(quality, dtype=np.float64) + (0.0 if factors is None else factors)

    @cached_property
    def live(self) -> Indices | None:
        """Those of `Live`."""

        def find() -> Live:
            quality = self.data.quality(self.rows)
            return Live(None if quality is None or quality.all() else np.flatnonzero(quality))

        if self.data.quality(NO_ITEMS) is None:
            return None
        return (self.memo if self.n_items > QUICKLY_READ else forgetful)("live", Live, find).positions

    def count_drawable(self, exclude: Indices) -> int:
        """How many items have a quality above 0 and are not in `exclude`, which repeats none."""
        if self.live is None:
            return self.n_items - len(exclude)
        return len(self.live) - int(np.count_nonzero(self.log_quality(exclude) != -np.inf))

    def drawable(self, exclude: Indices) -> Indices:
        """Their sorted positions."""
        if self.live is not None and not len(exclude):
            return self.live
        allowed = np.full(self.n_items, True)
        allowed[exclude] = False
        return np.flatnonzero(allowed) if self.live is None else self.live[allowed[self.live]]

    def distinct(self, positions: Indices) -> Indices:
        """The places in `positions` of the items that are not known to be an exact copy of an earlier one."""
        return np.arange(len(positions))

    def spectrum(
        self, kernel: Kernel | None, log_quality: Floats | None, memo: Memo = forgetful, *, delicate: bool = False
    ) -> Spectrum:
        """The spectrum of L under `kernel`, with these qualities in place of the items' own."""
        return decompose(self.similarity(None, kernel), log_quality, memo, delicate=delicate)

    def log_dets(self, kernel: Kernel | None, sets: Sets, *, whole_samples: bool) -> Floats:
        """log det S among each set. Reads only the items in them."""
        touched, places = np.unique(sets.items, return_inverse=True)
        return log_dets(self.similarity(touched, kernel), sets._replace(items=places))


class FeatureItems(Items):
    """S is the `kernel` of the rows."""

    def similarity(self, positions: Indices | None = None, kernel: Kernel | None = None) -> Similarity:
        kernel, rows = kernel or self.resolved_kernel, self.rows_at(positions)
        assert kernel is not None
        if kernel.rank is not None or kernel.type in _CHECKED_TYPES:
            announce("Making the kernel's features", self.similarity_cost(self.n_items if rows is None else len(rows)))
        if rows is None or kernel.approximation is not None:  # An approximation is fitted to the whole data.
            return Similarity.of_checked_features(self.data.values, kernel, rows)
        values, places = self.data.gather(rows)
        return Similarity.of_checked_features(values, kernel, places)

    def similarity_cost(self, n_rows: int | None = None) -> Cost:
        kernel, data, cost = self.kernel, self.data, Cost()
        assert kernel is not None
        n_rows = self.n_items if n_rows is None else n_rows
        if kernel.lacks_bandwidth and not self.data_memo.holds(f"{kernel}/resolved"):
            cost += median_cost(data.n_items, data.dimension)
        if kernel.type in _CHECKED_TYPES:
            cost += Cost(n_rows * data.dimension * 2e-9 * (1 + (kernel.degree or 0)))
        return cost if kernel.rank is None else cost + approximation_cost(kernel, data.n_items, n_rows, data.dimension)

    def distinct(self, positions: Indices) -> Indices:
        values, places = self.data.gather(positions if self.rows is None else self.rows[positions])
        known = np.flatnonzero(places >= 0)
        rows = values[places[known]] + 0.0  # -0.0 becomes 0.0
        keys = rows.view(f"V{rows.shape[1] * rows.itemsize}") if rows.shape[1] else np.zeros(len(rows))
        return np.union1d(known[np.unique(keys, return_index=True)[1]], np.flatnonzero(places < 0))


class MatrixItems(Items):
    """S is the data, repaired as far as rounding explains its faults."""

    def similarity(self, positions: Indices | None = None, kernel: Kernel | None = None) -> Similarity:
        rows = self.rows_at(positions)
        return self._whole if rows is None else self._whole.take(rows)

    def similarity_cost(self, n_rows: int | None = None) -> Cost:
        return Cost() if self.data_memo.holds("repair") else repair_cost(self.data.n_items)

    def check(self) -> None:
        """Refuse a faulty matrix now, and not on first use."""
        self.similarity(NO_ITEMS)

    @cached_property
    def _whole(self) -> Similarity:
        repair = self.data_memo("repair", MatrixRepair, lambda: repair_matrix(self.data.values))
        return Similarity.of_checked_matrix(self.data.values, repair)


class MarginalItems(MatrixItems):
    """The data is a marginal kernel K, and S = K (I - K)⁻¹. An eigenvalue of 1 leaves it a spectrum but no matrix."""

    is_marginal = True

    def similarity_cost(self, n_rows: int | None = None) -> Cost:
        n = self.data.n_items
        return Cost() if self.data_memo.holds("marginal") else decomposition_cost(n, n)

    def check(self) -> None:
        if self.factorised().triangle is None:
            self.of_query(None, None, forgetful).spectrum(None, None)

    def factorised(self) -> Factorised:
        """What draws the DPP of K itself with no eigenvalues."""
        data, items = self.data, np.arange(self.data.n_items)[::-1]
        return self.data_memo("factor", Factorised, lambda: Factorised.of_dpp(marginal_triangle(data.values), items))

    @cached_property
    def own_spectrum(self) -> Spectrum:
        """That of S on the whole data."""
        return self.data_memo("marginal", Spectrum, lambda: marginal_spectrum(self.data.values))

    @cached_property
    def _whole(self) -> Similarity:
        if self.own_spectrum.n_certain:
            raise InvalidInputError("This call needs L, which a marginal_kernel with an eigenvalue of 1 does not have.")
        return similarity_of_spectrum(self.own_spectrum)

    def spectrum(
        self, kernel: Kernel | None, log_quality: Floats | None, memo: Memo = forgetful, *, delicate: bool = False
    ) -> Spectrum:
        if self.rows is None and log_quality is None:
            return self.own_spectrum
        return reweighted(self.own_spectrum, np.arange(self.n_items) if self.rows is None else self.rows, log_quality)

    def log_dets(self, kernel: Kernel | None, sets: Sets, *, whole_samples: bool) -> Floats:
        rows = sets if self.rows is None else sets._replace(items=self.rows[sets.items])
        return log_dets_of_spectrum(self.own_spectrum, rows, whole_samples=whole_samples)
