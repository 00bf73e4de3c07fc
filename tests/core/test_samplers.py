"""Each exact sampler passes a chi-square on whole subsets that a slightly wrong sampler fails."""

import numpy as np
import pytest

from dppserve import DPP, Kernel
from dppserve.errors import InvalidKernelError, RankError
from dppserve.runtime.streams import new_stream
from dppserve.samplers import projection, sequential
from dppserve.samplers.pinned import sample_pinned
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.conditioning import conditioned
from dppserve.spectra.eigenvector_choice import ANY_SIZE
from dppserve.spectra.spectrum import Spectrum
from tests.kernel_cases import largest_deviation
from tests.laws import assert_follows, enumerate_law

FEATURES = np.random.default_rng(0).standard_normal((8, 6)) * np.linspace(0.4, 1.5, 8)[:, None]
MATRIX = FEATURES @ FEATURES.T
LINEAR = DPP.of_features(FEATURES, Kernel("linear"))


@pytest.mark.parametrize("size", [None, 1, 3, 6])
def test_dpp_and_m_dpp(size):
    assert_follows(LINEAR.law(size).sample(30_000, rng=1), enumerate_law(MATRIX, size))


def test_projection():
    vectors = np.linalg.qr(FEATURES[:, :3])[0]
    assert_follows(Ensemble(Spectrum.projection(vectors)).sample(20_000, rng=2), enumerate_law(vectors @ vectors.T, 3))


def test_items_spread_over_many_table_entries():
    rng = np.random.default_rng(3)
    features, rows = np.zeros((3001, 6)), np.array([0, 7, 8, 1500, 1501, 2900, 2999, 3000])
    features[rows] = FEATURES
    samples = DPP.of_features(features, Kernel("linear")).law(3).sample(20_000, rng=rng)
    assert set(np.concatenate(samples)) == set(rows)
    assert_follows([np.searchsorted(rows, sample) for sample in samples], enumerate_law(MATRIX, 3))


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(("include", "exclude"), [([2], []), ([], [0, 1]), ([], [5, 6, 7]), ([0, 6], [3])])
def test_conditioning(size, include, exclude):
    samples = LINEAR.law(size, include=include, exclude=exclude).sample(30_000, rng=4)
    assert_follows(samples, enumerate_law(MATRIX, size, include, exclude))


def test_batched_sampler_over_several_rounds(monkeypatch):
    monkeypatch.setattr(projection, "_ALL_IN_ONE_ROUND", 1)
    spectrum = Spectrum.projection(np.linalg.qr(FEATURES[:, :4])[0])
    samples = [projection.draw_batched(spectrum, np.arange(4), new_stream(5, index)) for index in range(8000)]
    assert_follows(samples, enumerate_law(spectrum.vectors @ spectrum.vectors.T, 4))


def test_conditioned_spectrum_on_borrowed_tables():
    spectrum = conditioned(LINEAR.law().target.whole_spectrum, np.array([7]), np.array([0]))
    samples = [projection.draw_batched(spectrum, np.array([0, 3]), new_stream(6, index)) for index in range(6000)]
    vectors = spectrum.rows(np.arange(8))[:, [0, 3]]
    assert_follows(samples, enumerate_law(vectors @ vectors.T, 2))


def by_cholesky(law, n_samples, key):
    return sequential.draw(law.target, n_samples, key, np.inf)


@pytest.mark.parametrize("include", [[], [40]])
def test_a_cholesky_factor_of_the_heaviest_items_with_a_tail_that_matters(monkeypatch, include):
    monkeypatch.setattr(sequential, "_head_size", lambda *_: 14)
    rng = np.random.default_rng(7)
    features, scores = rng.standard_normal((45, 3)) + 1, np.linspace(0, 1, 45)
    dpp = DPP.of_features(features, Kernel("cosine"), scores=scores, diversity=0.5)
    samples = by_cholesky(dpp.law(2 + len(include), include=include), 60_000, 8).samples
    assert np.mean([sample[0] < 30 for sample in samples]) > 0.3
    weighted = features * (np.exp((scores - 0.5) / scores.std() / 2) / np.linalg.norm(features, axis=1))[:, None]
    assert_follows(samples, enumerate_law(weighted @ weighted.T, 2 + len(include), include))


@pytest.mark.parametrize(("size", "include"), [(None, []), (None, [1, 6]), (1, []), (3, []), (4, [5, 2])])
def test_one_cholesky_factor(size, include):
    quality = np.array([1, 2, 0.5, 1, 0, 3, 1, 0.7]) + (size == 3) * 0.3
    law = DPP.of_features(FEATURES, Kernel("linear"), quality=quality).law(size, include=include)
    samples = by_cholesky(law, 30_000, 12).samples
    assert_follows(samples, enumerate_law(MATRIX * np.outer(quality, quality), size, include))


@pytest.mark.parametrize(("size", "conditions"), [(None, {}), (3, {}), (4, {"include": [5, 2], "exclude": [0]})])
@pytest.mark.parametrize("kernel", ["linear", "cosine"])
def test_a_few_scored_items_in_one_call(kernel, size, conditions):
    features, scores = FEATURES * (np.arange(8) != 4)[:, None], np.array([1, 2, 0.5, 1, 4, 3, 1, 0.7])
    law = DPP.of_features(features, Kernel(kernel), scores=scores, diversity=0.6).law(size, **conditions)
    drawn = [law.draw(20, rng=seed) for seed in range(1500)]
    assert {each.method for each in drawn} == {"cholesky"}
    lengths = np.linalg.norm(FEATURES, axis=1) if kernel == "cosine" else 1
    weighted = features * (np.exp((scores - scores.mean()) / scores.std() / 3) / lengths)[:, None]
    samples = [sample for each in drawn for sample in each.samples]
    assert_follows(samples, enumerate_law(weighted @ weighted.T, size, **conditions))


def test_a_marginal_kernel_needs_no_eigenvalues():
    """Eight items of twenty can be drawn, so that whole subsets can be counted."""
    items, kernel = np.array([0, 3, 4, 9, 10, 15, 17, 19]), np.zeros((20, 20))
    kernel[np.ix_(items, items)] = np.eye(8) - np.linalg.inv(np.eye(8) + MATRIX)
    law = DPP.of_marginal_kernel(kernel).law()
    drawn = [law.draw(20, rng=seed) for seed in range(1500)]
    assert {each.method for each in drawn} == {"cholesky"}
    assert_follows([items.searchsorted(sample) for each in drawn for sample in each.samples], enumerate_law(MATRIX))
    for faulty in (kernel - 0.1 * np.eye(20), kernel + 0.5 * np.eye(20)):
        with pytest.raises(InvalidKernelError, match="eigenvalues in"):
            DPP.of_marginal_kernel(faulty)


def test_a_dense_kernel_needs_no_eigenvalues():
    points = np.random.default_rng(17).standard_normal((700, 6))
    law = DPP.of_features(points).law(8)
    drawn = [law.draw(20, rng=seed) for seed in range(300)]
    assert {each.method for each in drawn} == {"cholesky"}
    samples, rings = (
        [sample for each in drawn for sample in each.samples],
        np.linalg.norm(points, axis=1).argsort().argsort(),
    )
    assert largest_deviation(samples, law.inclusion_probabilities(), rings // 70) < 3.5


@pytest.mark.parametrize("size", [None, 4])
def test_skipped_columns_leave_the_law_as_it_is(size):
    """Few items of many make long skips, across which several members have to be carried."""
    points = np.random.default_rng(19).standard_normal((22 if size else 15, 2))
    quality = np.full(len(points), 0.5)
    matrix = np.exp(-np.square(points[:, None] - points).sum(axis=2) / 2) * 0.25
    law = DPP.of_features(points, Kernel("gaussian", 1.0), quality=quality).law(size)
    assert_follows(by_cholesky(law, 80_000, 20).samples, enumerate_law(matrix, size))


def test_flat_scores_need_no_eigenvalues():
    rng = np.random.default_rng(13)
    features, scores = rng.standard_normal((120, 80)) + 1, rng.standard_normal(120)
    law = DPP.of_features(features, scores=scores, diversity=0.9).law(9, include=[3], exclude=[4])
    drawn = [law.draw(10, rng=seed) for seed in range(200)]
    assert {each.method for each in drawn} == {"cholesky"}
    counts = np.bincount(np.concatenate([sample for each in drawn for sample in each.samples]))
    assert counts[3:5].tolist() == [2000, 0]
    counts, chances = np.delete(counts, [3, 4]), np.delete(law.inclusion_probabilities(), [3, 4])
    assert 0.7 < np.mean((counts - 2000 * chances) ** 2 / (2000 * chances * (1 - chances))) < 1.35


@pytest.mark.parametrize("boost", [0, 1e12])
def test_many_unlike_candidates_need_no_matrix(boost):
    rng = np.random.default_rng(14)
    features, scores = rng.standard_normal((700, 300)) + 0.5, rng.standard_normal(700)
    features[:100] = features[0]  # Independent draws would take more of these copies.
    scores[-1] -= boost
    law = DPP.of_features(features, scores=scores, diversity=0.9).law(9, include=[400], exclude=[401])
    drawn = [law.draw(10, rng=seed) for seed in range(150)]
    assert {each.method for each in drawn} == {"intermediate"}
    counts = np.bincount(np.concatenate([sample for each in drawn for sample in each.samples]), minlength=700)
    chances = law.inclusion_probabilities()
    assert counts[400:402].tolist() == [1500, 0]
    assert counts[:100].sum() == pytest.approx(1500 * chances[:100].sum(), rel=0.08)
    counts, chances = counts[402:-1], chances[402:-1]
    assert 0.75 < np.mean((counts - 1500 * chances) ** 2 / (1500 * chances * (1 - chances))) < 1.25


def test_the_cholesky_route_declines_what_rounding_would_decide():
    features = np.tile(np.random.default_rng(14).standard_normal((8, 80)), (15, 1))
    with pytest.raises(RankError, match="rank of 8"):
        DPP.of_features(features, scores=np.arange(120.0), diversity=0.95).sample(9, rng=0)
    assert by_cholesky(DPP.of_features(features, quality=np.full(120, 1e9)).law(), 1, 0) is None


@pytest.mark.parametrize(("size", "include"), [(ANY_SIZE, [0]), (2, [7]), (5, [0, 3, 4]), (6, [1, 2])])
def test_included_items_need_no_new_spectrum(size, include):
    samples = sample_pinned(LINEAR.law().target.whole_spectrum, size, np.array(include), 30_000, 15)
    law = enumerate_law(MATRIX, None if size == ANY_SIZE else size, include)
    assert_follows([[*sample, *include] for sample in samples], law)


@pytest.mark.parametrize("diversity", [0.02, 0.05, 0.1])
def test_the_default_bandwidth_allows_for_steep_scores(diversity):
    points = np.random.default_rng(16).standard_normal((600, 2))
    scores = -np.linalg.norm(points - [0.3, 0.1], axis=1)
    law = DPP.of_features(points, scores=scores, diversity=diversity).law(30)
    assert len(set(law.sample(rng=0)[0])) == 30
    assert law.inclusion_probabilities().sum() == pytest.approx(30)
    assert law.kernel.bandwidth <= DPP.of_features(points).law(30).kernel.bandwidth


def test_large_samples_have_the_right_marginals():
    rng = np.random.default_rng(9)
    law = DPP.of_features(rng.standard_normal((400, 220)), quality=np.exp(rng.standard_normal(400))).law(180)
    samples, chances = law.sample(150, rng=10), law.inclusion_probabilities()
    assert all(len(set(sample)) == 180 for sample in samples)
    z = (np.bincount(np.concatenate(samples), minlength=400) - 150 * chances) / np.sqrt(150 * chances * (1 - chances))
    assert 0.8 < np.mean(z**2) < 1.25


def test_a_seed_repeats_and_more_samples_extend_fewer():
    few, many = LINEAR.law(3).sample(5, rng=2**63 - 1), LINEAR.law(3).sample(9000, rng=2**63 - 1)
    np.testing.assert_array_equal(few, many[:5])
    assert not np.array_equal(few, LINEAR.law(3).sample(5, rng=0))


def test_seeds_do_not_depend_on_the_basis_of_tied_eigenvalues():
    rng = np.random.default_rng(11)
    vectors, log_values = np.linalg.qr(rng.standard_normal((50, 6)))[0], np.array([1.0, 0, 0, 0, 0, -1])
    turned = -vectors
    turned[:, 1:5] = vectors[:, 1:5] @ np.linalg.qr(rng.standard_normal((4, 4)))[0]
    first, second = (Ensemble(Spectrum.of_eigenvectors(v, log_values), 3).sample(200, rng=0) for v in (vectors, turned))
    np.testing.assert_array_equal(first, second)


def test_empty_cases():
    assert [len(sample) for sample in DPP.of_matrix(np.zeros((3, 3))).law().sample(2)] == [0, 0]
    assert len(LINEAR.sample(0)) == len(DPP.of_features(np.zeros((0, 3))).sample()) == 0
    assert list(LINEAR.sample(2, include=[5, 1])) == [1, 5]
