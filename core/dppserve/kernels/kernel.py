"""The choice of kernel, and its defaults."""

import math
import sys
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, fixed_sample
from dppserve.runtime.compiling import vectorised
from dppserve.runtime.cost import Cost

WITH_BANDWIDTH = ("gaussian", "laplacian", "matern32", "matern52")
TYPES = ("auto", "cosine", "linear", "polynomial", "jaccard", *WITH_BANDWIDTH)
APPROXIMATIONS = ("fourier", "nystrom")
MAX_DEGREE = 100

_COSINE_FROM_DIMENSION = 32
_DEFAULT_DEGREE = 2
_DEFAULT_RANK = 256


@dataclass(frozen=True)
class Kernel:
    """How alike two feature vectors x and y are, with r = ‖x - y‖ / bandwidth.

    | `type`       | S(x, y)                                                    |
    |--------------|------------------------------------------------------------|
    | `auto`       | `cosine` from 32 dimensions on, otherwise `gaussian`       |
    | `cosine`     | x · y / (‖x‖ ‖y‖)                                          |
    | `linear`     | x · y                                                      |
    | `gaussian`   | exp(-r² / 2)                                               |
    | `laplacian`  | exp(-‖x - y‖₁ / bandwidth)                                 |
    | `matern32`   | (1 + √3 r) exp(-√3 r)                                      |
    | `matern52`   | (1 + √5 r + 5 r² / 3) exp(-√5 r)                           |
    | `polynomial` | M(x) · M(y), with M all monomials up to total `degree` (2) |
    | `jaccard`    | Σ min(x, y) / Σ max(x, y), for features of 0 or more       |

    `approximation` (`fourier` or `nystrom`) swaps S for a stand-in of the given `rank` (256).

    >>> Kernel().resolved(np.array([[0.0], [3.0]]))
    Kernel(type='gaussian', bandwidth=3.0, degree=None, approximation=None, rank=None)
    """

    type: str = "auto"
    bandwidth: float | None = None
    degree: int | None = None
    approximation: str | None = None
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.type not in TYPES:
            raise InvalidInputError(f"kernel.type must be one of {', '.join(TYPES)}; got {self.type!r}.")
        if self.bandwidth is not None:
            if not 1e-300 <= self.bandwidth < math.inf:
                raise InvalidInputError(f"kernel.bandwidth must be finite and above 0; got {self.bandwidth}.")
            self._require_type("kernel.bandwidth", WITH_BANDWIDTH)
        if self.degree is not None:
            if not 0 <= self.degree <= MAX_DEGREE:
                raise InvalidInputError(f"kernel.degree must be from 0 to {MAX_DEGREE}; got {self.degree}.")
            if self.type != "polynomial":
                raise InvalidInputError('kernel.degree needs kernel.type "polynomial".')
        if self.approximation not in (None, *APPROXIMATIONS):
            raise InvalidInputError(f"kernel.approximation must be fourier or nystrom; got {self.approximation!r}.")
        if self.approximation == "fourier":
            self._require_type("The fourier approximation", WITH_BANDWIDTH)
        if self.rank is not None and (self.approximation is None or self.rank < 1):
            raise InvalidInputError("kernel.rank must be 1 or more, and needs kernel.approximation beside it.")

    def _require_type(self, what: str, types: tuple[str, ...]) -> None:
        if self.type not in ("auto", *types):
            raise InvalidInputError(
                f"{what} does not apply to the {self.type} kernel; set kernel.type to one of {', '.join(types)}. "
                f"The default, auto, is cosine from {_COSINE_FROM_DIMENSION} dimensions on."
            )

    def for_dimension(self, dimension: int) -> "Kernel":
        """This kernel with every default filled in that does not depend on the numbers: all but the bandwidth."""
        return _with_defaults(self, dimension >= _COSINE_FROM_DIMENSION)

    @property
    def lacks_bandwidth(self) -> bool:
        """Whether the bandwidth is still to be taken from the data."""
        return self.bandwidth is None and self.type in WITH_BANDWIDTH

    @property
    def has_long_form(self) -> bool:
        """Whether its entries can be computed in 32 digits: it has a bandwidth, and is not approximated."""
        return self.bandwidth is not None and self.approximation is None

    def feature_count(self, dimension: int) -> float:
        """How many explicit features this kernel has, which bounds its rank; infinite if it has none."""
        count = dimension if self.type in ("cosine", "linear") else math.inf
        if self.degree is not None:
            count = min(math.comb(dimension + self.degree, self.degree), 10**18)
        if self.rank is None:
            return count
        return self.rank if self.approximation == "fourier" else min(self.rank, count)

    def resolved(self, features: Floats) -> "Kernel":
        """This kernel with all defaults filled in for `features` (n, d). Only the `fixed_sample` rows are read."""
        kernel = self.for_dimension(features.shape[1])
        if not kernel.lacks_bandwidth:
            return kernel
        sample = features[fixed_sample(len(features))]
        return replace(kernel, bandwidth=_median_distance(sample, manhattan=kernel.type == "laplacian"))


AUTO = Kernel()


def as_kernel(kernel: Kernel | None) -> Kernel:
    """A caller's `kernel`, checked. None stands for the default."""
    if kernel is None or isinstance(kernel, Kernel):
        return kernel or AUTO
    example = kernel if isinstance(kernel, str) else "cosine"
    raise InvalidInputError(f'kernel must be a dppserve.Kernel, such as Kernel("{example}"); got {kernel!r:.60}.')


@lru_cache(maxsize=256)
def _with_defaults(kernel: Kernel, high_dimension: bool) -> Kernel:
    if kernel.type == "auto":
        kernel = replace(kernel, type="cosine" if high_dimension else "gaussian")
    if kernel.type == "polynomial" and kernel.degree is None:
        kernel = replace(kernel, degree=_DEFAULT_DEGREE)
    if kernel.approximation is not None and kernel.rank is None:
        kernel = replace(kernel, rank=_DEFAULT_RANK)
    return kernel


def median_cost(n_items: int, dimension: int) -> Cost:
    """What finding a default bandwidth costs."""
    rows = min(n_items, 1000)
    return Cost(rows**2 * (1e-8 + 1e-10 * dimension), 8 * rows * (4 * dimension + rows))


def _median_distance(sample: Floats, *, manhattan: bool) -> float:
    """The median non-zero distance between rows, or 1 if there is none."""
    rows = np.array(sample, np.float64, order="C")
    with np.errstate(over="ignore"):
        steps = np.abs(np.diff(rows, axis=0)).max(axis=1, initial=0.0)
        if not steps.any():
            return 1.0
        # Measured in a typical step, distances near the median can be squared whatever the scale and the outliers.
        steps = np.sort(steps[steps > 0])
        unit = 2.0 ** round(min(max(math.log2(steps[(len(steps) - 1) // 2]), -1000), 1000))
        distances = _distances(rows, 1 / unit, manhattan)
        middle = 2 * len(distances) - np.count_nonzero(distances) - 1  # Twice the median's place, after any zeros.
        distances.partition(middle // 2)  # `np.median` splits at several places, which is ten times slower.
        lower = distances[middle // 2]
        upper = distances[middle // 2 + 1 :].min() if middle % 2 else lower
        return min(max(float((lower + upper) / 2 * unit), 1e-300), sys.float_info.max)


@vectorised
def _distances(rows: Floats, scale: float, manhattan: bool) -> Floats:
    distances, pair = np.empty(len(rows) * (len(rows) - 1) // 2), 0
    for i in range(len(rows)):
        for j in range(i):
            total = 0.0
            for k in range(rows.shape[1]):
                gap = (rows[i, k] - rows[j, k]) * scale
                total += abs(gap) if manhattan else gap * gap
            distances[pair] = total if manhattan else math.sqrt(total)
            pair += 1
    return distances
