"""Which route serves a law, and at what price. A price is modelled, so nothing here is timed."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from dppserve import DPP, Kernel, Workspace
from dppserve.errors import BeyondLimitsError


def normal(n, d):
    return np.random.default_rng([n, d]).standard_normal((n, d), np.float32)


@contextmanager
def announcements(**limits):
    """The seconds and bytes of each step that is announced in the block."""
    steps = []
    with Workspace(admit=lambda *step: steps.append(step), **limits).active():
        yield steps


def price(law, n_samples=1, **limits):
    """The draw, and the most seconds and bytes that were asked for it, beforehand or on the way."""
    with announcements(**limits) as steps:
        cost = law.sampling_cost(n_samples)
        drawn = law.draw(n_samples, rng=1)
    return drawn, *np.max([(cost.seconds, cost.bytes), *steps], axis=0)


def test_a_kernel_of_unknown_rank_is_refused_once_its_rank_shows():
    law = DPP.of_features(normal(2200, 10), Kernel("laplacian")).law(10)
    assert law.probabilities_cost().bytes < 100e6
    with Workspace(bytes=100e6).active(), pytest.raises(BeyondLimitsError, match=r"2,200 items needs about 0\.20 GB"):
        law.inclusion_probabilities()


def test_a_warm_dpp_is_priced_by_the_size_in_its_spectrum():
    law = DPP.of_features(normal(1500, 500)).law()
    assert price(law)[1] > 0.05 and law.sampling_cost().seconds == 0
    drawn, seconds, _ = price(law)
    assert len(drawn.samples[0]) > 300 and 0.005 < seconds < 0.05


@pytest.mark.parametrize("n_excluded", [8000, 15_000])
def test_excluding_much_of_a_warm_dataset_is_not_free(n_excluded):
    dpp = DPP.of_features(normal(20_000, 64))
    dpp.sample(10)
    assert price(dpp.law(expected_size=10, exclude=np.arange(n_excluded)))[1] > 0.005


def test_steep_scores_are_priced_by_the_few_items_that_matter():
    features, scores = normal(4000, 384), np.random.default_rng(0).gumbel(size=4000)
    drawn, seconds, _ = price(DPP.of_features(features, scores=scores).law(10))
    assert drawn.method == "cholesky" and seconds < 0.002
    assert DPP.of_features(features, scores=scores, diversity=0.9).law(300).sampling_cost().seconds > 0.002


def test_probabilities_under_scores_cost_no_more_than_a_decomposition():
    law = DPP.of_features(normal(1600, 16), scores=np.random.default_rng(0).gumbel(size=1600), diversity=0.3).law(10)
    with announcements() as steps:
        assert law.inclusion_probabilities().sum() == pytest.approx(10)
    assert max(steps)[0] < 1.5


def test_a_smaller_input_is_neither_refused_nor_far_dearer():
    seconds = [price(DPP.of_features(normal(n, 8)).law(expected_size=10), bytes=2**30)[1] for n in (3000, 6000, 20_000)]
    assert max(seconds) < 1.5 * seconds[-1]


def test_probabilities_are_never_of_another_law_than_the_draws():
    law = DPP.of_features(normal(1600, 8)).law(expected_size=10)
    with Workspace(bytes=60e6).active():
        assert not law.draw(rng=0).exact
        with pytest.raises(BeyondLimitsError, match="Decomposing"):
            law.draw(rng=0, estimate=False)


def test_limits_refuse_a_route_but_never_shape_it():
    features = normal(120_000, 10)

    def drawn(**limits):
        with Workspace(**limits).active():
            return DPP.of_features(features).sample(36, rng=1).tolist()

    assert drawn() == drawn(bytes=150e6, seconds=20)
    with pytest.raises(BeyondLimitsError):
        drawn(bytes=50e6)


def test_the_route_does_not_depend_on_what_is_kept():
    features = normal(300, 6)
    warm = DPP.of_features(features)
    warm.law(5).inclusion_probabilities()
    for fields in ({}, {"exclude": [1]}, {"include": [2]}):
        assert warm.sample(5, rng=3, **fields).tolist() == DPP.of_features(features).sample(5, rng=3, **fields).tolist()


@pytest.mark.parametrize(
    ("shape", "kernel", "diversity", "size", "method"),
    [
        ((900, 8), "gaussian", None, 10, "cholesky"),
        ((900, 2), "gaussian", None, 10, "spectral"),
        ((4000, 2), "gaussian", None, 20, "spectral"),
        ((8000, 8), "gaussian", None, 20, "intermediate"),
        ((20_000, 64), "cosine", None, 10, "spectral"),
        ((1000, 384), "gaussian", 0.5, 30, "cholesky"),
        ((3000, 200), "cosine", 0.9, 100, "spectral"),
    ],
)
def test_each_route_asks_for_its_memory(shape, kernel, diversity, size, method):
    scored = {} if diversity is None else {"scores": np.random.default_rng(0).random(shape[0]), "diversity": diversity}
    features = normal(*shape)
    for _ in range(2):  # Compiling takes memory too.
        tracemalloc.start()
        drawn, _, n_bytes = price(DPP.of_features(features, Kernel(kernel), **scored).law(size))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert drawn.method == method and peak < 3 * n_bytes
