"""Small problems that reach every compiled loop of sampling, so that no real one has to wait for the compiler."""

import math

import numpy as np

from dppserve.kernels import Kernel, Similarity
from dppserve.laws.dpp import DPP
from dppserve.linalg.tridiagonal import Reduction
from dppserve.runtime.streams import new_stream
from dppserve.samplers import intermediate
from dppserve.samplers.projection import draw_batched
from dppserve.spectra.eigenvector_choice import select
from dppserve.spectra.spectrum import Spectrum


def compile_sampling() -> None:
    """Compile the loops, or load them from Numba's cache."""
    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float64):
        features = rng.standard_normal((150, 32)).astype(dtype)
        DPP.of_features(features, scores=np.arange(150.0) ** 8).sample(3, rng=0)
        DPP.of_features(features[:100], Kernel("gaussian")).law(2).inclusion_probabilities()
        Similarity.of_features(features, Kernel("gaussian")).correlations(np.arange(150), np.arange(150))
        DPP.of_matrix(np.eye(2, dtype=dtype), quality=[1.0, 1e-30]).law().log_probabilities([[0]])
        DPP.of_features(features[:40]).sample(2, include=[0], rng=0)
        DPP.of_features(features[:40], scores=np.arange(40.0), diversity=1.0).law(2).inclusion_probabilities([0])
        DPP.of_features(features[:9], scores=np.arange(9.0)).sample(2, rng=0)
        Similarity.of_features(features[:5], Kernel("gaussian", approximation="fourier", rank=2))
        DPP.of_features(features[:9, :2], Kernel("polynomial")).sample(2, rng=0)
        DPP.of_features(features[:5] ** 2, Kernel("jaccard")).sample(2, rng=0)
        DPP.of_features(features[:5, :1], Kernel("gaussian", 1e4)).sample(3, rng=0)
        target = DPP.of_features(features[:, :3], Kernel("gaussian", 2.0)).law().target
        for size in (2, 20):  # by independent proposals, and by the split
            intermediate.sample(target, intermediate.prepare(target.pool, size), 1, 0, math.inf)
    Reduction(np.eye(2)).expand()
    stream, chosen = new_stream(0, 0), np.empty(3, np.int64)
    draw_batched(Spectrum.projection(np.eye(2)), chosen[: select(np.ones(2), 2, stream, chosen)], stream)
