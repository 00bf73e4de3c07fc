"""The tutorial's coreset: an m-DPP on random Fourier features, here weighted by its exact inclusion probabilities."""

from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.plans import CoresetPlan
from dppserve.coresets.problem import CoresetProblem
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve.laws.dpp import DPP
from dppserve.runtime.arrays import Indices
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.spectrum import Spectrum


def fourier_kernel(kernel: Kernel, size: int) -> Kernel:
    """`kernel` as `m_dpp` reads it: Gaussian unless it says otherwise, and by default on 4 × size Fourier features."""
    if kernel.approximation == "nystrom":
        raise InvalidInputError("Method m_dpp works on Fourier features; set kernel.approximation to fourier.")
    kind = "gaussian" if kernel.type == "auto" else kernel.type
    return replace(kernel, type=kind, approximation="fourier", rank=kernel.rank or max(64, 4 * size))


@dataclass(frozen=True)
class FourierPlan(CoresetPlan):
    """The m-DPP of L = √w F Fᵀ √w, with F the Fourier features of `kernel` and w the input weights."""

    kernel: Kernel
    spectrum: Spectrum

    @classmethod
    def of(cls, problem: CoresetProblem, size: int, kernel: Kernel) -> "FourierPlan":
        """Costs O(n rank (d + rank))."""
        quality = None if problem.weights is None else np.sqrt(problem.weights)
        law = DPP.of_features(problem.features, fourier_kernel(kernel, size), quality=quality).law(size)
        probabilities = law.inclusion_probabilities()
        assert law.kernel is not None
        return cls(size, probabilities, tuple(law.notes), law.kernel, law.ensemble.spectrum)

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O(size³) a sample."""
        return np.array(Ensemble(self.spectrum, self.size).sample(n_samples, rng=rng))
