"""The items that a law is about, described lazily, so that a cached spectrum is served without touching them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dppserve.kernels import Kernel, Similarity
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.memo import Memo, forgetful
from dppserve.spectra import decompose
from dppserve.spectra.determinants import log_det_similarity, log_det_spectrum
from dppserve.spectra.marginal import reweighted
from dppserve.spectra.spectrum import Spectrum

_QUICKLY_READ = 4096


@dataclass(frozen=True)
class Live:
    """The positions of the items whose quality is above 0; None if that is all of them."""

    positions: Indices | None


@dataclass(frozen=True)
class GroundSet:
    """`similarity(kernel, positions)` and `log_quality(positions)` give S and log q; None stands for all positions.

    `kernel` is resolved, or None for a matrix. `default_bandwidth` says that the user did not choose it.
    `one_off` says that the qualities serve one query, so that a decomposition will not be used again.
    `narrowed` says that the items are one query's candidates, so that it will seldom be.
    `marginal` gives a marginal kernel's own spectrum, and the items' rows in it (None: all, in order).
    `whole` is the dataset that the items are `rows` of (-1 if missing); both are None if they are all of it.
    """

    n_items: int
    dimension: int
    kernel: Kernel | None
    similarity: Callable[[Kernel | None, Indices | None], Similarity]
    log_quality: Callable[[Indices | None], Floats | None]
    memo: Memo
    default_bandwidth: bool = False
    one_off: bool = False
    marginal: Callable[[], tuple[Spectrum, Indices | None]] | None = None
    narrowed: bool = False
    whole: "GroundSet | None" = None
    rows: Indices | None = None

    @property
    def live(self) -> Indices | None:
        """The positions of the items whose quality is above 0; None if that is all of them."""

        def find() -> Live:
            log_quality = self.log_quality(None)
            if log_quality is None or log_quality.min(initial=0.0) > -np.inf:
                return Live(None)
            return Live(np.flatnonzero(log_quality > -np.inf))

        if self.log_quality(np.empty(0, np.int64)) is None:
            return None
        return (self.memo if self.n_items > _QUICKLY_READ else forgetful)("live", Live, find).positions

    def count_drawable(self, exclude: Indices) -> int:
        """How many items have a quality above 0 and are not in `exclude`, which repeats none."""
        if (live := self.live) is None:
            return self.n_items - len(exclude)
        log_quality = self.log_quality(exclude)
        return len(live) - int(np.count_nonzero(log_quality != -np.inf))

    def take(self, kept: Indices, memo: Memo, *, narrowed: bool) -> "GroundSet":
        """The items at the positions `kept`."""
        return replace(
            self,
            n_items=len(kept),
            similarity=lambda kernel, positions: self.similarity(
                kernel, kept if positions is None else kept[positions]
            ),
            log_quality=lambda positions: self.log_quality(kept if positions is None else kept[positions]),
            memo=memo,
            narrowed=narrowed or self.narrowed,
            whole=self.whole or self,
            rows=kept if self.rows is None else self.rows[kept],
        )

    def distinct(self, positions: Indices) -> Indices:
        """The places in `positions` of the items that are no exact copy of an earlier one."""
        if self.kernel is None or not self.dimension:
            return np.arange(len(positions))
        form = self.similarity(Kernel("linear"), positions).form
        values = form.data[form.rows] + 0.0  # -0.0 becomes 0.0
        known = np.flatnonzero(form.rows >= 0)
        firsts = np.unique(values[known].view(f"V{values.shape[1] * values.itemsize}"), return_index=True)[1]
        return np.union1d(known[firsts], np.flatnonzero(form.rows < 0))

    def rank_bound(self, kernel: Kernel | None) -> float:
        """The number of explicit features under `kernel`; infinite if it has none."""
        return math.inf if kernel is None else kernel.feature_count(self.dimension)

    def spectrum(
        self, kernel: Kernel | None, log_quality: Floats | None, memo: Memo = forgetful, *, delicate: bool = False
    ) -> Spectrum:
        """The spectrum of L under `kernel`, with these qualities in place of the items' own."""
        if self.marginal is None:
            return decompose(self.similarity(kernel, None), log_quality, memo, delicate=delicate)
        spectrum, rows = self.marginal()
        if rows is None and log_quality is None:
            return spectrum
        return reweighted(spectrum, np.arange(spectrum.n_items) if rows is None else rows, log_quality)

    def log_dets(self, kernel: Kernel | None, stacks: Sequence[Indices], *, whole_samples: bool) -> list[Floats]:
        """log det S among each row of each stack. Reads only the items in them."""
        if self.marginal is not None:
            spectrum, rows = self.marginal()
            return [
                np.array([log_det_spectrum(spectrum, s[s >= 0], whole_sample=whole_samples) for s in sets])
                for sets in (stacks if rows is None else [rows[sets] for sets in stacks])
            ]
        if not stacks:
            return []
        touched, places = np.unique(np.concatenate([sets.ravel() for sets in stacks]), return_inverse=True)
        similarity, parts = self.similarity(kernel, touched), np.split(places, np.cumsum([s.size for s in stacks]))
        return [log_det_similarity(similarity, part.reshape(s.shape)) for s, part in zip(stacks, parts, strict=False)]
