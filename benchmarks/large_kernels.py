"""The samplers that need no decomposition, beside DPPy's: Markov-chain steps, and exact draws from a large kernel."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from dppy.finite_dpps import FiniteDPP
from dppy.mcmc_sampling import add_exchange_delete_sampler, basis_exchange_sampler
from sklearn.gaussian_process.kernels import RBF

from benchmarks.harness import Table, duration, race, timed, verdict
from dppserve import DPP
from dppserve.kernels import Kernel, Similarity
from dppserve.samplers.chains import run_chains
from dppserve.samplers.route import Pool

N_ITEMS = 100_000
OUR_STEPS, THEIR_STEPS = 50_000, 2000


def run(data: Path) -> Iterator[Table]:
    yield _chain_steps()
    points = np.random.default_rng(0).standard_normal((N_ITEMS, 10))
    embeddings = _embeddings(data)
    for features in points, embeddings:  # compiles both routes, at both precisions
        for size in 3, 20:
            DPP.of_features(features[:6000], kernel=_gaussian(features)).sample(size, rng=0)
    yield _beside_alpha(points, embeddings)
    yield _larger_samples(points, embeddings)


def _gaussian(features: np.ndarray, factor: float = 1.0) -> Kernel:
    """The Gaussian kernel, with `factor` times the median distance as its bandwidth."""
    return Kernel("gaussian", factor * (Kernel("gaussian").resolved(features).bandwidth or 1.0))


def _embeddings(data: Path) -> np.ndarray:
    documents, rng = np.load(data / "text/banking77_docs_emb.npy").astype(np.float32), np.random.default_rng(0)
    blends = documents[rng.integers(len(documents), size=N_ITEMS)]
    blends += 0.3 * documents[rng.integers(len(documents), size=N_ITEMS)]
    return blends / np.linalg.norm(blends, axis=1, keepdims=True)


def _step_row(chain: str, n_items: int, size: int) -> list[object]:
    points, everything = np.random.default_rng(0).standard_normal((n_items, 10)), np.arange(n_items)
    similarity = Similarity.of_features(points, Kernel("gaussian", 2.0))
    resizes = chain == "add_delete_swap"
    log_quality = np.full(n_items, 0.5 * np.log(size / n_items) if resizes else 0.0)
    matrix = similarity.correlations(everything, everything) * np.exp(2 * log_quality[0])
    steps, results = OUR_STEPS // (size if chain == "gibbs" else 1), []

    def ours() -> None:
        fixed = None if resizes else size
        pool = Pool.of(similarity, log_quality, everything[:0])
        results.append(run_chains(pool, fixed, chain=chain, steps=steps, rng=0))

    ours()
    start, peer = results[0].samples[0].tolist(), add_exchange_delete_sampler if resizes else basis_exchange_sampler
    visited = peer(matrix, start, THEIR_STEPS, random_state=0)
    their_rate = np.mean([set(before) != set(after) for before, after in itertools.pairwise(visited)])
    mine, theirs = race(ours, lambda: peer(matrix, start, THEIR_STEPS, random_state=0), seconds=0.5, warm=False)
    our_step, their_step, our_rate = mine.median / steps, theirs.median / THEIR_STEPS, results[0].acceptance_rate
    ratio = their_step / our_step
    case = [chain, n_items, len(start), duration(our_step), duration(their_step), ratio]
    target = "none: DPPy has no such chain" if chain == "gibbs" else verdict(ratio, 20)
    return [*case, target, f"{our_rate:.0%}, {their_rate:.1%}", float(ratio * our_rate / their_rate)]


def _chain_steps() -> Table:
    cases = [("swap", 1000, 10), ("swap", 5000, 20), ("swap", 5000, 50), ("swap", 5000, 100)]
    cases += [("add_delete_swap", 1000, 15), ("add_delete_swap", 5000, 80), ("gibbs", 1000, 10)]
    method = (
        "Gaussian kernel of bandwidth 2 on standard normal points in 10 dimensions. DPPy is given the matrix and a "
        "start; dppserve's time includes finding its start and computing each entry. DPPy's exchange chain, which the "
        "`swap` and `gibbs` rows are set against, stays idle on half its steps, so the last column compares the time "
        "for each step that changes the set."
    )
    columns = ["chain", "n", "size", "dppserve", "DPPy", "ratio", "target", "steps that move", "ratio a move"]
    return Table("One step of a Markov chain", method, columns, [_step_row(*case) for case in cases])


def _first_and_later(features: np.ndarray, kernel: Kernel, size: int, seed: int, later: int) -> list[float]:
    """The seconds from the features to a first sample, then those of each later sample."""
    made: list[DPP] = []

    def first() -> None:
        made.append(DPP.of_features(features, kernel=kernel))
        made[0].sample(size, rng=seed)

    seeds = itertools.count(1000 * seed + 1)
    return [timed(first), *(timed(lambda: made[0].sample(size, rng=next(seeds))) for _ in range(later))]


def _alpha_draws(features: np.ndarray, bandwidth: float, size: int, seed: int, later: int) -> list[float]:
    peer, state = FiniteDPP("likelihood", L_eval_X_data=(RBF(bandwidth), features)), np.random.RandomState(seed)
    options = {"mode": "alpha", "random_state": state, "verbose": False, "early_stop": True}
    return [timed(lambda: peer.sample_exact_k_dpp(size, **options)) for _ in range(1 + later)]


def _beside_alpha(points: np.ndarray, embeddings: np.ndarray) -> Table:
    rows = []
    for features, seeds in (points, 15), (embeddings, 5):
        kernel, ours, theirs = _gaussian(features), [], []
        for seed in range(seeds):
            ours.append(_first_and_later(features, kernel, 10, seed, 3))
            theirs.append(_alpha_draws(features, kernel.bandwidth or 1.0, 10, seed, 3))
        for draw, part in ("first", slice(1)), ("later", slice(1, None)):
            mine, peer = float(np.median(np.array(ours)[:, part])), float(np.median(np.array(theirs)[:, part]))
            target = verdict(peer / mine, 5) if features is points else "none"
            rows.append([features.shape[1], draw, duration(mine), duration(peer), peer / mine, target])
    method = (
        "m = 10 of 100,000 items under a Gaussian kernel at the median distance, through `DPP.sample`; "
        "medians over seeds. The 10-d points are standard normal; the 384-d ones are blends of two Banking77 "
        "embeddings. DPPy's `alpha` sampler has `early_stop` on, so it returns its first sample of that size."
    )
    return Table("Exact draws from a large kernel", method, ["d", "draw", "dppserve", "DPPy", "ratio", "target"], rows)


def _larger_samples(points: np.ndarray, embeddings: np.ndarray) -> Table:
    cases = [(points, 0.25, 100), (points, 0.5, 50), (points, 1, 20), (points, 1, 50), (points, 1, 100)]
    cases += [(points, 4, 100), (embeddings, 1, 50)]
    rows = []
    for features, factor, size in cases:
        first, *later = _first_and_later(features, _gaussian(features, factor), size, 0, 6)
        rows.append([features.shape[1], factor, size, duration(first), duration(float(np.mean(later)))])
    method = "The same items. The bandwidth is a multiple of the median distance; later is the mean of six draws."
    return Table("Larger exact samples", method, ["d", "bandwidth", "m", "first", "later"], rows)
