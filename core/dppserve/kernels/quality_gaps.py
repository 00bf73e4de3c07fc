"""Log qualities with vast gaps between them, as boosts and masks of 1e9 give.

Beside a log quality of 1e9, a float has no digits left for the differences that decide the rest. So each vast gap is
narrowed to one that still makes every probability across it exactly 0 or 1 in floats. Only log-probabilities can
tell, and they get the difference back.
"""

from typing import NamedTuple

import numpy as np

from dppserve.runtime.arrays import Floats, Indices

# Wider than the whole range of a float, with room for any S_ii.
_GAP = 2000.0


class NarrowedGaps(NamedTuple):
    """`log_quality` with narrowed gaps. Group g starts at `starts[g]` there, and truly lies `shifts[g]` higher."""

    log_quality: Floats
    starts: Floats = np.zeros(1)
    shifts: Floats = np.zeros(1)

    @classmethod
    def of(cls, log_quality: Floats) -> "NarrowedGaps":
        """Narrow the gaps, leaving the group that holds log q = 0 where it is."""
        extreme = np.count_nonzero(np.abs(log_quality) > _GAP)
        if not extreme or extreme == np.count_nonzero(log_quality == -np.inf):
            return cls(log_quality)
        levels = np.unique(np.append(log_quality[log_quality > -np.inf], 0.0))
        cuts = np.flatnonzero(np.diff(levels) > _GAP)
        lows, highs = levels[np.append(0, cuts + 1)], levels[np.append(cuts, -1)]
        starts = np.append(0.0, np.cumsum(highs - lows + _GAP)[:-1])
        home = np.searchsorted(lows, 0.0, side="right") - 1
        starts += lows[home] - starts[home]
        group = np.maximum(np.searchsorted(lows, log_quality, side="right") - 1, 0)
        return cls(log_quality - lows[group] + starts[group], starts, np.where(lows == lows[home], 0.0, lows - starts))

    def log_probability_shift(self, items: Indices, log_values: Floats, size: int | None) -> float:
        """What log P(items) lacks, for a law with these eigenvalues whose typical sample has `size` items.

        A `size` of None stands for a DPP that is not rescaled.
        """
        if size == 0:
            return 0.0
        edge = self._group(np.zeros(1) if size is None else log_values[size - 1 : size] / 2)[0]
        held = np.bincount(self._group(self.log_quality[items]), minlength=len(self.starts))
        typical = np.bincount(self._group(log_values / 2), minlength=len(self.starts))
        typical[: edge + 1] = 0
        return float(2 * (held - typical) @ (self.shifts - self.shifts[edge]))

    def _group(self, levels: Floats) -> Indices:
        return np.maximum(np.searchsorted(self.starts - _GAP / 2, levels) - 1, 0)
