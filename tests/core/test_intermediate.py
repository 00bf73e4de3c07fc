import itertools
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dppserve import DPP
from dppserve.errors import BeyondLimitsError, ImpossibleConditionError, RankError
from dppserve.kernels import Kernel, Similarity
from dppserve.runtime.blocks import Workspace
from dppserve.runtime.cost import Budget
from dppserve.samplers import intermediate as sampler
from dppserve.samplers.intermediate import Independent, Prepared, plan_independent
from dppserve.samplers.pivots import Pivots, PivotSearch
from dppserve.samplers.split import Forecast, Split, build_split
from dppserve.spectra.eigenvector_choice import ANY_SIZE
from tests.kernel_cases import (
    gaussian,
    gaussian_matrix,
    graded_case,
    graded_law,
    inclusion_probabilities,
    largest_deviation,
    pool_of,
    small_case,
)
from tests.laws import assert_follows, enumerate_law, fits

CONDITION = {"include": [2], "exclude": [5]}


def prepare(similarity, log_quality=None, size=None, *, expected_size=None, include=(), exclude=()):
    pool = pool_of(similarity, log_quality, include, exclude)
    return sampler.prepare(pool, ANY_SIZE if size is None else size - len(include), expected_size)


def sample(prepared, similarity, n_samples=1, *, rng):
    law = SimpleNamespace(similarity=similarity, note=lambda *notes: None)
    return sampler.sample(law, prepared, n_samples, rng, np.inf).samples


def forced(similarity, log_quality, size, rank=0, slack=0.5, include=(), exclude=()):
    """Independent proposals if `rank` is 0, and otherwise the split with a head of that rank."""
    pool = pool_of(similarity, log_quality, include, exclude)
    count = ANY_SIZE if size is None else size - len(include)
    if not rank:
        return Prepared(plan_independent(pool, Pivots.included(pool, Budget()), count, Budget()))
    pivots = PivotSearch(pool, Budget()).extend(rank)
    return Prepared(build_split(pool, pivots, count, Forecast(0.0, slack, 0.0, 0.0)))


@pytest.mark.parametrize("size", [3, None])
@pytest.mark.parametrize("condition", [{}, CONDITION])
def test_independent_proposals_follow_the_law(size, condition):
    similarity, log_quality, matrix = small_case()
    prepared = forced(similarity, log_quality - 0.3, size, **condition)
    law = enumerate_law(matrix * np.exp(-0.6), size, **condition)
    assert_follows(sample(prepared, similarity, 15_000, rng=1), law)


@pytest.mark.parametrize(
    ("size", "rank", "slack", "condition"),
    [(3, 4, 0.3, {}), (2, 2, 1.0, {}), (4, 3, 0.5, CONDITION), (None, 4, 0.4, {})],
)
def test_the_split_follows_the_law(size, rank, slack, condition):
    similarity, log_quality, matrix = small_case(bandwidth=1.2 if size else 1.5)
    prepared = forced(similarity, log_quality, size, rank, slack, **condition)
    assert prepared.sampler.tail_mean > 0.2
    assert_follows(sample(prepared, similarity, 5000, rng=2), enumerate_law(matrix, size, **condition))


def test_the_head_alone_fails_the_same_test():
    similarity, log_quality, matrix = small_case(bandwidth=1.5)
    split = forced(similarity, log_quality, 3, rank=4).sampler
    samples = sample(Prepared(replace(split, tail_mean=0.0)), similarity, 5000, rng=2)
    assert not fits(samples, enumerate_law(matrix, 3))


@pytest.mark.parametrize("size", [4, None])
def test_qualities_over_thousands_of_orders_of_magnitude(size):
    points, log_quality = graded_case()
    similarity = gaussian(points, 1.0)
    prepared = forced(similarity, log_quality, size, rank=5)
    assert prepared.sampler.tail_mean > 0.1
    assert_follows(sample(prepared, similarity, 4000, rng=3), graded_law(points, log_quality, size))


@pytest.mark.parametrize(("size", "bandwidth", "route"), [(5, 0.3, Independent), (20, 2.0, Split), (None, 2.0, Split)])
def test_inclusion_probabilities_on_a_large_kernel(size, bandwidth, route):
    """30,000 items on 400 points. Copies of a point act as one item with their total weight, so the law is known."""
    rng = np.random.default_rng(4)
    points, point_of = rng.normal(size=(400, 5)), rng.integers(0, 400, 30_000)
    log_quality = rng.normal(size=30_000) + points[point_of, 0] / 2 - 4.3
    roots = np.sqrt(np.bincount(point_of, np.exp(2 * log_quality)))
    expected = inclusion_probabilities(gaussian_matrix(points, bandwidth) * roots * roots[:, None], size)

    similarity = gaussian(points[point_of], bandwidth)
    prepared = prepare(similarity, log_quality, size)
    assert isinstance(prepared.sampler, route) and prepared.log_scale is None and not prepared.notes
    samples = [point_of[drawn] for drawn in sample(prepared, similarity, 300, rng=5)]
    rings = np.argsort(np.argsort(np.linalg.norm(points, axis=1))) // 50
    assert largest_deviation(samples, expected, rings) < 3.5


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian", "matern52", "jaccard", "polynomial"])
def test_boosted_items_among_many_in_little_memory(kernel):
    features = np.random.default_rng(0).random((20_000, 8)).astype(np.float32)
    features[1] = features[0]
    log_quality = np.zeros(20_000)
    log_quality[:4] = 5000, 5000, 2000, -np.inf
    similarity = Similarity.of_features(features, Kernel(kernel))
    prepare(similarity.take(np.arange(50)), log_quality[:50], 12)  # compiling takes memory too
    tracemalloc.start()
    prepared = prepare(similarity, log_quality, 12, include=[7])
    first, again, other = ([s.tolist() for s in sample(prepared, similarity, 10, rng=seed)] for seed in (1, 1, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert first == again != other
    assert {drawn[0] for drawn in first} == {0, 1}
    for drawn in first:
        assert len(set(drawn)) == 12 and drawn == sorted(drawn) and drawn[1] == 2 and 3 not in drawn and 7 in drawn


@pytest.mark.parametrize("expected_size", [1e-300, 0.02, 0.04, 1.0, 5.9])
def test_the_estimated_scale_is_close_at_any_size(expected_size):
    similarity, log_quality, matrix = small_case()
    scale = np.exp(prepare(similarity, log_quality, expected_size=expected_size).log_scale)
    assert inclusion_probabilities(matrix * scale).sum() / expected_size == pytest.approx(1, abs=0.05)


def test_expected_size_is_met_and_said_to_be_estimated():
    similarity, log_quality, matrix = small_case(300)
    prepared = prepare(similarity, log_quality + 2000, expected_size=9.5)
    assert "estimated" in prepared.notes[0]
    assert inclusion_probabilities(matrix * np.exp(prepared.log_scale + 4000)).sum() == pytest.approx(9.5, rel=0.02)
    assert np.mean([len(drawn) for drawn in sample(prepared, similarity, 400, rng=1)]) == pytest.approx(9.5, abs=0.4)


def test_independent_proposals_keep_their_tables_off_the_heap(tmp_path):
    similarity, names = gaussian(np.random.default_rng(0).normal(size=(3_000_000, 2)), 0.01), itertools.count()
    prepare(similarity.take(np.arange(9)), size=2)  # compiling takes memory too
    workspace = Workspace(allocate=lambda shape, dtype: np.memmap(tmp_path / str(next(names)), dtype, "w+", 0, shape))
    tracemalloc.start()
    with workspace.active():
        prepared = prepare(similarity, size=5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * similarity.n_items
    assert len(sample(prepared, similarity, rng=0)[0]) == 5


def test_independent_proposals_say_when_they_are_not_worth_using():
    points = np.random.default_rng(0).normal(size=(5000, 3))
    narrow = DPP.of_features(points, Kernel("gaussian", 0.1)).law(30, include=[4]).target
    assert 4 in sampler.draw_independent(narrow, 1, 0, 1.0).samples[0]
    assert sampler.draw_independent(DPP.of_features(points, Kernel("gaussian", 2.0)).law(30).target, 1, 0, 1.0) is None


def test_the_pilot_of_a_large_set_forecasts_from_a_part_of_it():
    points = np.random.default_rng(0).normal(size=(200_000, 6))
    assert prepare(gaussian(points, 0.02), size=600).sampler.seconds_per_sample < 1
    assert prepare(gaussian(points, 0.3), size=15_000).sampler is None


def test_laws_with_one_outcome():
    similarity, _, _ = small_case(4, bandwidth=30.0)
    for fields, outcome in [
        ({"size": 0}, []),
        ({"size": 4}, [0, 1, 2, 3]),
        ({"size": 2, "include": [3, 1]}, [1, 3]),
        ({"expected_size": 1, "include": [2]}, [2]),
        ({"exclude": [0, 1, 2, 3]}, []),
    ]:
        assert [s.tolist() for s in sample(prepare(similarity, **fields), similarity, 2, rng=0)] == [outcome] * 2


def test_sizes_near_the_numerical_rank_are_noted_and_then_refused():
    similarity = gaussian(np.linspace(0, 1, 2000)[:, None], 1.0)
    assert not prepare(similarity, size=4).notes
    assert "rounding may move" in prepare(similarity, size=7).notes[0]
    with pytest.raises(RankError, match="edge of the kernel's numerical rank"):
        prepare(similarity, np.full(2000, 50.0))


def test_impossible_requests_name_their_cause():
    similarity = gaussian(np.tile(np.eye(3), (1000, 1)), 1.0)
    with pytest.raises(RankError, match="has rank 3"):
        prepare(similarity, size=4)
    with pytest.raises(RankError, match="has rank 3"):
        prepare(similarity, size=4, include=[0, 1, 2])
    with pytest.raises(ImpossibleConditionError, match="one repeats"):
        prepare(similarity, size=3, include=[0, 3])


@pytest.mark.parametrize(
    ("size", "limits"), [(3000, {}), (None, {}), (60, {"seconds": 0.5}), (60, {"bytes": 2e7})], ids=str
)
def test_work_beyond_the_limits_is_refused_before_the_head_is_built(size, limits):
    dpp = DPP.of_features(np.random.default_rng(0).normal(size=(100_000, 10)), Kernel("gaussian", 3.0))
    stages = set()
    workspace = Workspace(report=lambda stage, *_: stages.add(stage), **{"seconds": 120.0, **limits})
    with workspace.active(), pytest.raises(BeyondLimitsError, match=r"(?=.*mcmc)(?=.*nystrom)"):
        dpp.sample(size)
    assert "head" not in stages


@pytest.mark.parametrize("rank", [0, 1])
def test_a_wrong_forecast_ends_in_a_refusal(rank):
    similarity = small_case(200, bandwidth=3.0)[0]
    found = forced(similarity, None, 12 if rank else 2, rank)
    route = replace(found.sampler, count=12, seconds_per_sample=0.0, trial_seconds=1e-3)
    prepared = Prepared(route)
    with Workspace(seconds=0.1).active(), pytest.raises(BeyondLimitsError, match="mcmc"):
        sample(prepared, similarity, rng=0)
