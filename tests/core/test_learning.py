import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.learning.fitting import fit_kernel
from dppserve.learning.items import NamedItems
from dppserve.learning.likelihood import DppLikelihood
from dppserve.learning.normalisers import inverted
from dppserve.learning.observations import Observation
from tests.slates import BANDWIDTH, DIVERSITY, INTERCEPT, WEIGHTS, draw_dpp, gaussian, simulate


def log_probability(similarity, log_quality, chosen, fixed_size):
    """By enumeration, in logarithms."""

    def weight(subset):
        subset = list(subset)
        return np.linalg.slogdet(similarity[np.ix_(subset, subset)])[1] + 2 * log_quality[subset].sum()

    sizes = [len(chosen)] if fixed_size else range(len(similarity) + 1)
    subsets = [subset for size in sizes for subset in itertools.combinations(range(len(similarity)), size)]
    return weight(chosen) - logsumexp([weight(subset) for subset in subsets])


@pytest.mark.parametrize("fixed_size", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_value_and_gradient_match_enumeration(seed, fixed_size):
    rng = np.random.default_rng(seed)
    points, traits = rng.normal(size=(7, 3)), rng.normal(size=(7, 2))
    observations = [Observation(rng.permutation(7)[:size]) for size in (1, 2, 2, 5, 7)]
    for length in (1, 4, 4, 6):
        chosen = rng.permutation(length)[: rng.integers(1, length + 1)]
        observations.append(Observation(chosen, rng.permutation(7)[:length], rng.normal(size=length)))
    similarity = Similarity.of_features(points, Kernel(bandwidth=1.5))
    items = NamedItems(similarity, observations, None, traits)

    def enumerated(parameters):
        matrix, total = gaussian(points, 1.5 * np.exp(parameters[0])), 0.0
        log_quality = parameters[3] / 2 + (traits - traits.mean(0)) / traits.std(0) @ parameters[4:] / 2
        for observation in observations:
            rows = np.arange(7) if observation.candidates is None else observation.candidates
            scores = np.zeros(7) if observation.scores is None else observation.scores
            z = (scores - scores.mean()) / (scores.std() or 1)
            logs = log_quality[rows] + z * np.exp(parameters[1]) / 2
            total += log_probability(matrix[np.ix_(rows, rows)], logs, observation.chosen, fixed_size)
        return total / len(observations)

    parameters = rng.normal(size=6) * 0.6 + [0, seed, 0, 10 * (seed - 2), 0, 0]
    value, gradient = DppLikelihood(items, items.observations, fixed_size)(parameters, with_bandwidth=True)
    assert value == pytest.approx(enumerated(parameters), rel=1e-8)
    slopes = [(enumerated(parameters + step) - enumerated(parameters - step)) / 2e-5 for step in 1e-5 * np.eye(6)]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("n", [1, 30, 129])
def test_small_and_large_matrices_are_inverted(n):
    roots = np.random.default_rng(n).normal(size=(3, n, 2 * n))
    matrices = roots @ roots.mT
    log_dets, inverses = inverted(matrices.copy())
    np.testing.assert_allclose(log_dets, np.log(np.linalg.eigvalsh(matrices)).sum(axis=1))
    np.testing.assert_allclose(inverses @ matrices, np.tile(np.eye(n), (3, 1, 1)), atol=1e-12)


def test_missing_candidates_are_unlike_each_other():
    items = NamedItems(Similarity.of_features([[0.0], [1.0]]), [Observation([0, 2], [-1, 1, -1])])
    value, _ = DppLikelihood(items, items.observations)(np.array([0.0, 0.0, 1.0, 0.0]))
    assert value == pytest.approx(np.log(1 / 8))


@pytest.mark.parametrize("fixed_size", [False, True])
def test_recovers_the_parameters_of_clicked_slates(fixed_size):
    points, traits, slates = simulate(1000)
    observations = [Observation(*slate) for slate in slates]
    fit = fit_kernel(
        Similarity.of_features(points), observations, quality_features=traits, fixed_size=fixed_size, rng=0
    )
    assert fit.converged
    assert fit.kernel.bandwidth == pytest.approx(BANDWIDTH, rel=0.08)
    assert fit.diversity == pytest.approx(DIVERSITY, abs=0.02)
    np.testing.assert_allclose(fit.quality_weights, WEIGHTS, atol=0.05)
    np.testing.assert_allclose(np.log(fit.quality), fit.quality_intercept + traits @ fit.quality_weights, atol=1e-12)
    assert fixed_size or fit.quality_intercept == pytest.approx(INTERCEPT, abs=0.1)
    assert fit.held_out_log_likelihood > fit.default_held_out_log_likelihood + 1


@pytest.mark.parametrize("fixed_size", [False, True])
@pytest.mark.parametrize("kind", ["gaussian", "laplacian"])
def test_recovers_a_bandwidth_far_below_the_default_from_subsets_of_the_whole_data(kind, fixed_size):
    rng = np.random.default_rng(1)
    points = rng.uniform(size=(80, 1)) * 1e6 + 1.7e9
    matrix = gaussian(points, 2e4) if kind == "gaussian" else np.exp(-cdist(points, points) / 2e4)
    observations = [Observation(draw_dpp(matrix, rng)) for _ in range(200)]
    fit = fit_kernel(Similarity.of_features(points, Kernel(kind)), observations, fixed_size=fixed_size, rng=0)
    assert fit.kernel.bandwidth == pytest.approx(2e4, rel=0.12)
    assert fit.diversity == 0.5


def test_held_out_observations_do_not_inform_their_own_score():
    rng = np.random.default_rng(2)
    observations = [Observation([0], 2 * number + np.arange(2)) for number in range(40)]
    similarity, noise = Similarity.of_features(rng.normal(size=(80, 2))), rng.normal(size=(80, 60))
    fit = fit_kernel(similarity, observations, quality_features=noise, fixed_size=True, rng=0)
    assert fit.n_held_out == 8
    assert fit.default_held_out_log_likelihood == pytest.approx(np.log(0.5))
    assert fit.held_out_log_likelihood < -0.5 < -0.1 < fit.log_likelihood


@pytest.mark.parametrize("fixed_size", [False, True])
def test_masked_scores_leave_the_fit_as_it_was(fixed_size):
    points, traits, slates = simulate(150, length=20)
    plain = [Observation(*slate) for slate in slates]
    masked = [Observation(chosen, np.append(rows, -1), np.append(scores, -1e30)) for chosen, rows, scores in slates]
    settings = {"quality_features": traits, "fixed_size": fixed_size, "held_out": 0}
    first, second = (fit_kernel(Similarity.of_features(points), seen, **settings) for seen in (plain, masked))
    assert second.diversity == pytest.approx(first.diversity, abs=2e-3)
    assert second.log_likelihood == pytest.approx(first.log_likelihood, abs=1e-4)


def test_given_settings_are_kept():
    points, _, slates = simulate(30)
    similarity = Similarity.of_features(points, Kernel(bandwidth=0.7))
    fit = fit_kernel(similarity, [Observation(*slate) for slate in slates], fit_bandwidth=False, diversity=1.0, rng=0)
    assert (fit.kernel.bandwidth, fit.diversity) == (0.7, 1.0)


def test_impossible_observations_are_left_out_with_a_note():
    similarity = Similarity.of_features([[0.0], [0.0], [1.0], [3.0]])
    observations = [Observation(chosen) for chosen in ([0, 2], [0, 1], [3], [1], [2])]
    fit = fit_kernel(similarity, observations, quality=[1, 1, 1, 0], rng=0)
    assert (fit.n_observations, fit.quality[3]) == (3, 0)
    assert "2 observations, the first of them observations[1]" in fit.notes[0]


@pytest.mark.parametrize(
    ("observation", "settings", "words"),
    [
        (Observation([0, 0]), {}, "repeats"),
        (Observation([2], [0, 1]), {}, "chosen holds 2"),
        (Observation([0], [0, 9]), {}, "candidates holds 9"),
        (Observation([0], [0, 1], [1.0]), {}, "scores has 1"),
        (Observation([]), {}, "no chosen item"),
        (Observation([0]), {"quality_features": [[1.0]]}, "quality_features has 1 rows"),
        (Observation([0]), {"diversity": 0}, "diversity"),
        (Observation([0]), {"held_out": 1}, "held_out"),
    ],
)
def test_bad_input_names_its_cause(observation, settings, words):
    with pytest.raises(InvalidInputError, match=words):
        fit_kernel(Similarity.of_features([[0.0], [1.0], [3.0]]), [observation], **settings)
