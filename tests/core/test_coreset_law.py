"""`projection` is the projection DPP it claims to be, shown by enumeration."""

from collections import defaultdict
from itertools import combinations

import numpy as np
import pytest

from dppserve.coresets import CoresetProblem, CoresetSampler
from dppserve.coresets.schemes import capped_probabilities
from dppserve.kernels.approximations import fourier_features
from tests.laws import assert_follows, enumerate_law, marginals


def givens_kernel(probabilities):
    """The projection with this diagonal that rotations along the order give: rows are items, columns segments."""
    n_items, size = len(probabilities), round(probabilities.sum())
    vectors = np.zeros((n_items, size))
    carried, opened = np.zeros(size), 0
    for item, probability in enumerate(probabilities):
        held = carried @ carried
        if held >= probability - 1e-12:
            share = min(1.0, probability / held)
            vectors[item], carried = np.sqrt(share) * carried, np.sqrt(1 - share) * carried
        else:
            fresh, share = np.eye(size)[opened], (probability - held) / (1 - held)
            cos, sin = np.sqrt(1 - share), np.sqrt(share)
            vectors[item], carried, opened = cos * carried + sin * fresh, cos * fresh - sin * carried, opened + 1
    return vectors @ vectors.T


def pivotal_law(probabilities):
    """Every path of Deville and Tillé's duels between the undecided item and the next one."""
    states = {((), 0, probabilities[0]): 1.0}
    for item, new in enumerate(probabilities[1:], 1):
        following = defaultdict(float)
        for (taken, holder, held), chance in states.items():
            total = held + new
            if total < 1:
                following[taken, holder, total] += chance * held / total
                following[taken, item, total] += chance * new / total
            else:
                following[(*taken, holder), item, total - 1] += chance * (1 - new) / (2 - total)
                following[(*taken, item), holder, total - 1] += chance * (1 - held) / (2 - total)
        states = following
    law = defaultdict(float)
    for (taken, holder, held), chance in states.items():
        law[tuple(sorted((*taken, holder) if held > 0.5 else taken))] += chance
    return law


def scheme_kernel(scheme):
    kernel = np.zeros((len(scheme.expected_counts),) * 2)
    kernel[np.ix_(scheme.order, scheme.order)] = givens_kernel(scheme.expected_counts[scheme.order])
    kernel[scheme.certain, scheme.certain] = 1.0
    return kernel


def small_sampler(seed, method="projection", **options):
    points = np.random.default_rng(seed).standard_t(3, size=(8, 2))
    return CoresetSampler(CoresetProblem.of(points, **options), method=method)


@pytest.mark.parametrize("seed", range(12))
def test_ordered_pivotal_sampling_has_the_law_of_a_projection_dpp(seed):
    size = 2 + seed % 4
    scheme = small_sampler(seed).scheme(size)
    probabilities = scheme.expected_counts[scheme.order]
    kernel, law = givens_kernel(probabilities), pivotal_law(probabilities)
    np.testing.assert_allclose(kernel @ kernel, kernel, atol=1e-12)
    np.testing.assert_allclose(np.diag(kernel), probabilities, atol=1e-12)
    for count in range(1, size + 1):
        for subset in combinations(range(len(kernel)), count):
            included = sum(chance for drawn, chance in law.items() if set(subset) <= set(drawn))
            assert included == pytest.approx(np.linalg.det(kernel[np.ix_(subset, subset)]), abs=1e-12)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {}),
        (4, {"clusters": 2}),
        (3, {"objective": "uniform"}),
        (4, {"sensitivities": [50, 1, 2, 3, 1, 2, 5, 0.5]}),
        (3, {"weights": [0, 1, 2, 3, 1, 2, 0.5, 4]}),
    ],
)
def test_draws_follow_det_k_of_that_projection(size, options):
    scheme = small_sampler(1, **options).scheme(size)
    law = enumerate_law(scheme_kernel(scheme), size)
    np.testing.assert_allclose(marginals(law, 8), scheme.expected_counts, atol=1e-12)
    assert_follows(scheme.draw(60_000, np.random.default_rng(0)), law)


def test_segments_that_end_exactly_between_items_are_independent():
    scheme = small_sampler(2, objective="uniform").scheme(4)
    samples = scheme.draw(16_000, np.random.default_rng(0))
    subsets, counts = np.unique(samples, axis=0, return_counts=True)
    assert len(subsets) == 16
    assert np.abs(counts - 1000).max() < 120
    assert np.isin(samples, scheme.order[:2]).sum(axis=1).tolist() == [1] * len(samples)


@pytest.mark.parametrize("method", ["iid_sensitivity", "iid_uniform"])
def test_independent_draws_follow_the_multinomial(method):
    weights = np.array([1, 6, 1, 0, 2, 1, 9, 1])
    sampler = small_sampler(3, method, weights=weights)
    chances = sampler.sensitivities().values if method == "iid_sensitivity" else np.sign(weights)
    chances = chances / chances.sum()
    law = {(i, j): chances[i] * chances[j] * (1 + (i < j)) for i in range(8) for j in range(i, 8)}
    scheme = sampler.scheme(2)
    np.testing.assert_allclose(scheme.expected_counts, 2 * chances)
    assert_follows(scheme.draw(150_000, np.random.default_rng(0)), law)


@pytest.mark.parametrize("seed", range(20))
def test_capping_matches_taking_the_largest_outright_one_at_a_time(seed):
    rng = np.random.default_rng(seed)
    sensitivities = np.exp(rng.normal(size=30) * rng.choice([0.1, 3, 20]))
    size = int(rng.integers(1, 30))
    expected, free = np.ones(30), list(np.argsort(sensitivities))
    while (size - 30 + len(free)) * sensitivities[free[-1]] > sensitivities[free].sum():
        free.pop()
    expected[free] = (size - 30 + len(free)) * sensitivities[free] / sensitivities[free].sum()
    np.testing.assert_allclose(capped_probabilities(sensitivities, size), expected, rtol=1e-10)


def test_m_dpp_follows_its_fourier_kernel_and_has_exact_weights():
    weights = np.array([1, 6, 1, 0, 2, 1, 9, 1.0])
    sampler = small_sampler(4, "m_dpp", weights=weights)
    scheme = sampler.scheme(3)
    factor = fourier_features(sampler.problem.features, scheme.kernel) * np.sqrt(weights)[:, None]
    law = enumerate_law(factor @ factor.T, 3)
    assert_follows(scheme.draw(20_000, np.random.default_rng(0)), law)
    for drawn in sampler.sample(3, 20, rng=0):
        np.testing.assert_allclose(drawn.weights, weights[drawn.indices] / marginals(law, 8)[drawn.indices])
