"""Choosers who ignore similarity are told from those who avoid copies, and the fitted settings serve both."""

import numpy as np
import pytest
from scipy.special import expit, logsumexp

from dppserve import Kernel, Observation, Similarity, fit_kernel, rerank
from dppserve.learning.items import NamedItems
from dppserve.learning.likelihood import SwapLikelihood
from tests.slates import gaussian

TOPICS = np.arange(120) // 3
NOISE = np.random.default_rng(0).normal(size=(160, 48))
TRAITS = NOISE[:120, -1:]


def catalogue(spread):
    """Three versions of each topic, exact copies if `spread` is 0."""
    return 0.7 + NOISE[120:][TOPICS] + spread * NOISE[:120]


def slate(rng):
    rows = (3 * rng.choice(40, 6, replace=False)[:, None] + np.arange(3)).ravel()
    scores = rng.normal(size=40)[TOPICS[rows]] + 0.3 * rng.normal(size=18)
    return rows, (scores - scores.mean()) / scores.std()


def clicks(rows, logits, avoids_copies, rng):
    liked = np.flatnonzero(rng.random(len(rows)) < expit(logits - 1))
    return rng.permutation(liked[np.unique(TOPICS[rows[liked]], return_index=True)[1]]) if avoids_copies else liked


def precision(rows, logits, avoids_copies):
    """The expected share of a page that is clicked."""
    chances, topics = expit(logits - 1), TOPICS[rows]
    return sum(1 - np.prod(1 - chances[topics == t]) for t in set(topics)) / 6 if avoids_copies else chances.mean()


@pytest.mark.parametrize("avoids_copies", [False, True])
@pytest.mark.parametrize(
    ("kind", "spread", "sharpness", "weight"),
    [("cosine", 0.2, 0.5, 0), ("cosine", 0, 1, 0), ("gaussian", 0.2, 0.5, 0), ("cosine", 0.2, 2.5, 1)],
)
def test_the_fitted_settings_serve_both_kinds_of_chooser(kind, spread, sharpness, weight, avoids_copies):
    rng, points = np.random.default_rng(1), catalogue(spread)
    observations = [
        Observation(clicks(rows, sharpness * z + weight * TRAITS[rows, 0], avoids_copies, rng), rows, z)
        for rows, z in (slate(rng) for _ in range(200))
    ]
    fit = fit_kernel(Similarity.of_features(points, Kernel(kind)), observations, quality_features=TRAITS, rng=0)
    assert fit.held_out_log_likelihood > fit.default_held_out_log_likelihood
    if avoids_copies:
        assert fit.repulsion >= 0.5 and fit.diversity > 0.25
    else:
        assert (fit.repulsion, fit.diversity) == (0, 0.01 if spread else 0)
        assert fit.sharpness == pytest.approx(sharpness, rel=0.15)
        assert 2 * fit.quality_weights[0] == pytest.approx(weight / sharpness, abs=0.15)

    fitted, by_score = 0.0, 0.0
    for rows, z in (slate(rng) for _ in range(50)):
        similarity, logits = Similarity.of_features(points[rows], fit.kernel), sharpness * z + weight * TRAITS[rows, 0]
        page = rerank(similarity, z, size=6, diversity=fit.diversity, quality=fit.quality[rows]).indices
        best = np.argsort(-z)[:6]
        fitted += precision(rows[page], logits[page], avoids_copies)
        by_score += precision(rows[best], logits[best], avoids_copies)
    assert fitted > (1.05 if avoids_copies else 0.995) * by_score


def test_single_clicks_show_no_wish_for_variety_unless_a_dpp_is_asked_for():
    rng, similarity = np.random.default_rng(2), Similarity.of_features(catalogue(0.2))
    seen = [Observation([np.argmax(z + rng.gumbel(size=18))], rows, z) for rows, z in (slate(rng) for _ in range(200))]
    assert fit_kernel(similarity, seen, rng=0).repulsion == 0
    dpp = fit_kernel(similarity, seen, fit_repulsion=False, fixed_size=True, rng=0)
    assert (dpp.repulsion, dpp.diversity) == (1, pytest.approx(0.5, abs=0.05))


def test_the_pseudo_likelihood_and_its_gradient_match_determinants():
    rng = np.random.default_rng(3)
    points, traits = rng.normal(size=(7, 3)), rng.normal(size=(7, 1))
    seen = [Observation(rng.permutation(6)[:size], rng.permutation(7)[:6], rng.normal(size=6)) for size in (1, 3, 3, 6)]
    similarity = Similarity.of_features(points, Kernel(bandwidth=1.0))
    items = NamedItems(similarity, seen, None, traits)
    checked = items.observations

    def direct(parameters):
        matrix, total = gaussian(points, np.exp(parameters[0])), 0.0
        for one in checked:
            logits = np.exp(parameters[1]) * one.z + parameters[4] * (traits[one.rows, 0] / traits.std())
            for place, item in enumerate(one.chosen):
                rest, weights = np.delete(one.chosen, place), {}
                for other in set(range(6)) - set(rest):
                    rows = one.rows[np.append(rest, other)]
                    weights[other] = logits[other] + parameters[2] * np.linalg.slogdet(matrix[np.ix_(rows, rows)])[1]
                total += weights[item] - logsumexp(list(weights.values()))
        return total / len(seen)

    parameters = np.array([0.2, -0.3, 1.7, 0.5, 0.8])
    value, gradient = SwapLikelihood(items, checked)(parameters, with_bandwidth=True)
    assert value == pytest.approx(direct(parameters), rel=1e-4)
    slopes = [(direct(parameters + step) - direct(parameters - step)) / 2e-5 for step in 1e-5 * np.eye(5)]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-3, atol=1e-3)
