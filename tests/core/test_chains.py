import numpy as np
import pytest

from dppserve import DPP
from dppserve.errors import BeyondLimitsError, ImpossibleConditionError, InvalidInputError, RankError
from dppserve.kernels import Kernel, Similarity
from dppserve.runtime.blocks import Workspace
from dppserve.samplers import chains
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

CHAINS = [("swap", 4), ("gibbs", 4), ("add_delete_swap", None)]
every_chain = pytest.mark.parametrize(("chain", "size"), CHAINS)


def run_chains(similarity, log_quality=None, include=(), exclude=(), **options):
    return chains.run_chains(pool_of(similarity, log_quality, include, exclude), **options)


@every_chain
@pytest.mark.parametrize("condition", [{}, {"include": [2], "exclude": [5]}])
def test_whole_subsets_follow_the_law(chain, size, condition):
    similarity, log_quality, matrix = small_case()
    result = run_chains(similarity, log_quality, size=size, chain=chain, n_samples=8000, rng=1, **condition)
    assert_follows(result.samples, enumerate_law(matrix, size, **condition))
    assert result.chain == chain and 0.05 < result.acceptance_rate < 1 and not result.notes


@every_chain
def test_qualities_over_thousands_of_orders_of_magnitude(chain, size):
    points, log_quality = graded_case()
    result = run_chains(gaussian(points, 1.0), log_quality, size=size, chain=chain, n_samples=6000, rng=2)
    assert_follows(result.samples, graded_law(points, log_quality, size))


@pytest.mark.parametrize("chain", ["swap", "gibbs"])
@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_size_equal_to_the_rank_at_any_scale(chain, scale):
    features = np.random.default_rng(0).normal(size=(7, 3))
    similarity = Similarity.of_features(features * scale, Kernel("linear"))
    result = run_chains(similarity, size=3, chain=chain, n_samples=5000, rng=3)
    assert_follows(result.samples, enumerate_law(features @ features.T, 3))


def test_too_few_steps_fail_the_same_test_and_are_noted():
    similarity, log_quality, matrix = small_case()
    result = run_chains(similarity, log_quality, size=4, steps=3, n_samples=2000, rng=1)
    assert not fits(result.samples, enumerate_law(matrix, 4))
    assert result.steps == 3 and "fewer than the default" in result.notes[0]


def test_successive_samples_are_independent():
    similarity, log_quality, matrix = small_case(4)
    samples = run_chains(similarity, log_quality, size=2, n_samples=12000, rng=4).samples
    law = enumerate_law(matrix, 2)
    joint = {a + tuple(i + 4 for i in b): law[a] * law[b] for a in law for b in law}
    assert_follows([np.append(a, b + 4) for a, b in zip(samples[::2], samples[1::2], strict=True)], joint)


@pytest.mark.parametrize(("chain", "size"), [("swap", 12), ("gibbs", 12), ("add_delete_swap", None)])
def test_default_steps_hold_for_skewed_qualities_and_rare_items(chain, size):
    """200,000 items on 300 points. Copies of a point act as one item with their total weight, so the law is known."""
    rng = np.random.default_rng(6)
    points = rng.normal(size=(300, 3)) * np.where(np.arange(300) < 280, 0.3, 3.0)[:, None]
    point_of = np.concatenate([np.arange(300), rng.integers(0, 280, 199_700)])
    log_quality = 1.5 * rng.normal(size=len(point_of)) - np.where(point_of < 280, 6.0, 1.0)
    roots = np.sqrt(np.bincount(point_of, np.exp(2 * log_quality)))
    expected = inclusion_probabilities(gaussian_matrix(points, 1.0) * roots * roots[:, None], size)

    result = run_chains(gaussian(points[point_of], 1.0), log_quality, size=size, chain=chain, n_samples=600, rng=7)
    groups = np.maximum(np.arange(300) - 270, np.arange(300) % 10)
    assert largest_deviation([point_of[sample] for sample in result.samples], expected, groups) < 4


def test_a_long_run_on_an_ill_conditioned_kernel_keeps_its_accuracy():
    points = np.linspace(0, 1, 9)[:, None]
    assert np.linalg.cond(gaussian_matrix(points, 0.7)[:6, :6]) > 1e8
    samples = run_chains(gaussian(points, 0.7), size=6, steps=20_000, n_samples=100, rng=8).samples
    samples += run_chains(gaussian(points, 0.7), size=6, n_samples=2000, rng=9).samples
    law = enumerate_law(gaussian_matrix(points, 0.7), 6)
    assert fits(samples[:100], law)
    assert_follows(samples, law)


@pytest.mark.parametrize(
    ("expected_size", "shift", "include"), [(0.3, 0, []), (4.5, 3000, [1, 2]), (20, -3000, [])], ids=str
)
def test_expected_size_is_met_and_said_to_be_estimated(expected_size, shift, include):
    similarity, log_quality, _ = small_case(200)
    result = run_chains(
        similarity, log_quality + shift, expected_size=expected_size, include=include, n_samples=800, rng=5
    )
    sizes = [len(sample) for sample in result.samples]
    assert abs(np.mean(sizes) - expected_size) < 4 * np.std(sizes) / np.sqrt(len(sizes))
    assert "estimated" in result.notes[0]


@every_chain
@pytest.mark.parametrize("kernel", ["cosine", "laplacian", "matern32", "jaccard", "polynomial"])
def test_samples_are_valid_and_repeat_with_their_seed(chain, size, kernel):
    features = np.random.default_rng(1).random((40, 6)).astype(np.float32)
    features[1] = features[0]
    similarity = Similarity.of_features(features, Kernel(kernel))
    log_quality = np.where(np.arange(40) == 9, -np.inf, np.where(np.arange(40) < 2, 3.0, 0.0))
    first, again, other = (
        [s.tolist() for s in run_chains(similarity, log_quality, size=size, chain=chain, n_samples=20, rng=r).samples]
        for r in (1, 1, 2)
    )
    assert first == again != other
    for sample in first:
        assert sample == sorted(set(sample)) and 9 not in sample and sample[:2] != [0, 1]
        assert size is None or len(sample) == size


def test_laws_with_one_outcome():
    similarity, _, _ = small_case(4)
    for fields, outcome in [
        ({"size": 0}, []),
        ({"size": 4}, [0, 1, 2, 3]),
        ({"size": 4, "chain": "gibbs"}, [0, 1, 2, 3]),
        ({"size": 2, "include": [1, 3]}, [1, 3]),
        ({"expected_size": 1, "include": [2]}, [2]),
        ({"expected_size": 5e-324}, []),
        ({"exclude": [0, 1, 2, 3]}, []),
    ]:
        assert [s.tolist() for s in run_chains(similarity, n_samples=2, rng=0, **fields).samples] == [outcome] * 2


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"size": 4}, RankError, "has rank 3"),
        ({"expected_size": 3.5}, RankError, "has rank 3"),
        ({"size": 10**15}, RankError, "at most 5000"),
        ({"size": 5000}, RankError, "at most 4999 of the items can be sampled"),
        ({"size": 1, "include": [3, 4]}, InvalidInputError, "count towards"),
        ({"include": [0, 1]}, ImpossibleConditionError, "cannot be in one sample"),
        ({"include": [3, 4, 5, 6]}, ImpossibleConditionError, "cannot be in one sample"),
        ({"include": [2]}, ImpossibleConditionError, "zero vector"),
        ({"include": [4], "exclude": [4]}, InvalidInputError, "both"),
        ({"include": [5000]}, InvalidInputError, "include holds 5000"),
        ({"size": 2, "chain": "add_delete_swap"}, InvalidInputError, "swap or gibbs"),
        ({"size": 2, "expected_size": 2}, InvalidInputError, "not both"),
        ({"expected_size": np.nan}, InvalidInputError, "0 or more"),
        ({"size": 2, "steps": 0}, InvalidInputError, "steps"),
        ({"size": 2, "steps": 10**12}, BeyondLimitsError, "fewer steps"),
    ],
)
def test_refusals_name_their_cause(fields, error, words):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(5000, 3)) @ rng.normal(size=(3, 8))
    features[1], features[2] = 2 * features[0], 0
    how = {name: value for name, value in fields.items() if name in ("chain", "steps")}
    asked = {name: value for name, value in fields.items() if name not in how}
    with pytest.raises(error, match=words):
        DPP.of_features(features, Kernel("linear")).law(**asked).sample_by_chain(rng=0, **how)


def test_sizes_near_the_numerical_rank_are_noted_and_then_refused():
    similarity = gaussian(np.linspace(0, 1, 2000)[:, None], 1.0)
    assert "rounding may move" in run_chains(similarity, size=7, rng=0).notes[0]
    with pytest.raises(RankError, match="edge of the kernel's numerical rank"):
        run_chains(similarity, np.full(2000, 50.0), rng=0)


def test_a_long_run_can_be_cancelled():
    def cancel(stage, done, total):
        if stage == "chains" and done:
            raise InterruptedError

    with Workspace(report=cancel).active(), pytest.raises(InterruptedError):
        run_chains(small_case()[0], size=3, steps=10**9, rng=0)


def test_estimated_seconds_grow_with_the_work():
    def seconds(n_items=1000, size=10, n_samples=100):
        return chains.chain_cost(n_items, 10, size, "swap", None, n_samples).seconds

    assert 5 * seconds() < seconds(n_samples=1000) < 11 * seconds()
    assert seconds(n_items=10**7) > 10 * seconds()
    assert seconds(size=100) > 50 * seconds()
