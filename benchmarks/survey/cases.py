"""Every row of the table. `reason` is the measured cause of a miss, and shows only while the row misses."""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from benchmarks.survey import floors, inputs, peers
from benchmarks.survey.inputs import Fields, Maker, features, graph, matrix, scored_hits, scores, some, subsets
from benchmarks.survey.library import Solver


class Rival(NamedTuple):
    """dppserve should be at least `target` times as fast."""

    name: str
    solver: Solver
    target: float = 2.0


def _floor(solver: Solver) -> Rival:
    return Rival(f"*{solver.__name__}*", solver, 1 / 3)


@dataclass(frozen=True)
class Case:
    """`call` is a path below /v1. `fields` never change, and `request` makes those that are new each time.

    It runs on `n` / 40, `n` / 10 and `n` items. A `cold` case gets new data for every call.
    """

    name: str
    call: str
    data: Maker
    n: int
    rival: Rival
    fields: Fields = field(default_factory=dict)
    request: Maker = inputs.nothing
    _: KW_ONLY
    via: Literal["Python", "stored", "JSON", "base64", "CLI"] = "Python"
    cold: bool = False
    reason: str = ""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.via}, {'cold' if self.cold else 'warm'})"


cold, stored = partial(Case, cold=True), partial(Case, via="stored")
stored_cold, command = partial(cold, via="stored"), partial(cold, via="CLI")

DPPY, PYVERSITY = Rival("DPPy", peers.dppy), Rival("pyversity", peers.pyversity)
SKLEARN, PYGSP = Rival("scikit-learn", peers.scikit_learn), Rival("PyGSP", peers.pygsp)
LEVERAGES, DETERMINANTS = _floor(floors.leverages), _floor(floors.determinants)
GRID, CENTRES = Rival("pyversity", peers.pyversity_grid), Rival("scikit-learn", peers.nearest_to_centres)
PAIRS = Rival("NumPy", peers.all_pairs)
HITS, NEIGHBOURS = _floor(floors.hits), _floor(floors.neighbours)
GRAM, INVERSES, HASHING = _floor(floors.gram), _floor(floors.inverses), _floor(floors.hashing)

M_DPP, DPP, INCLUSION, LOG = "m-dpp/sample", "dpp/sample", "inclusion-probabilities", "log-probability"
SAMPLE_NODES, RECONSTRUCT = "graph/sample", "graph/reconstruct"
D7, D20, D96, D384 = features(7), features(20), features(96), features(384)
M, NODES, BAND, CLUSTERS = {"size": 12}, {"size": 25}, {"bandwidth": 25}, {"size": 300, "clusters": 12}
REGRESSION = {"size": 300, "objective": "linear_regression"}

SAME_PRODUCTS = "DPPy's two matrix products, and sampling tables too"
FEATURES = "Three matrix products of the same sizes as the peer's are most of the time"
FOURIER_SUM = "An m-DPP takes 14 complex determinants a subset; the floor takes one"
ORDERING = "Ordering the items, which is what lowers the variance, takes most of the time"
SKETCHING = "Small n: checks and sketches take about as long as the pairs, which meet on one thread"
SMALL_SAMPLE = "Small samples: checks, small NumPy calls, and an `eigh` for the distance that the coreset went by"
FRAMEWORK = "Reading ids and scores, which both sides do, is most of the time"
PARSING = "simdjson alone takes 23 ns a number, and the peer's whole parse 60"
START_UP = "Two thirds of a start go to importing NumPy, Arrow, pydantic and LLVM"
READING = "`coverage` makes about as many passes over its hits as the peer, which is a DPP"
SCAN = "Up to 4,000 items, both sides read every vector; HTTP and re-ranking take longer than that"
LISTS = "Measuring the lists, which the peer does not do, takes as long as making them"
ONE_BLOCK = "Small n: the rows are one block, on one thread, and are scaled for each of two passes"
TABLE = "Small n: the table of distances takes nearly half the time, and the search in it a third"
SMALL_EIGH = "Small n: fixed work round the one `eigh`"
SMALL_CALLS = "25 hits: small NumPy and LAPACK calls, none above a twentieth of the time"
LANCZOS = "500 nodes: Lanczos, which the peer runs too, takes at least half the time"


def _under(**kernel: str) -> Fields:
    return M | {"kernel": kernel}


CASES = [
    # First draws
    cold("m-DPP, cosine", M_DPP, D96, 120_000, DPPY, M, reason=SAME_PRODUCTS),
    stored_cold("m-DPP, cosine", M_DPP, D96, 120_000, DPPY, M, reason=SAME_PRODUCTS),
    cold("m-DPP, linear", M_DPP, D96, 120_000, DPPY, _under(type="linear"), reason=SAME_PRODUCTS),
    cold("m-DPP, polynomial", M_DPP, D7, 120_000, DPPY, _under(type="polynomial"), reason=SAME_PRODUCTS),
    *(
        cold(f"m-DPP, {name}", M_DPP, features(20, positive=True), 1600, DPPY, _under(type=name))
        for name in ("gaussian", "laplacian", "matern32", "matern52", "jaccard")
    ),
    *(
        cold(f"m-DPP, {name}", M_DPP, D20, 40_000, DPPY, _under(type="gaussian", approximation=name), reason=FEATURES)
        for name in ("fourier", "nystrom")
    ),
    *(
        cold(f"m-DPP, {dtype} matrix, rank {rank or 'n'}", M_DPP, matrix(dtype, rank), 4000, DPPY, M)
        for dtype in ("float64", "float32")
        for rank in (None, 60)
    ),
    cold("DPP, marginal kernel", DPP, matrix("float64", name="marginal_kernel"), 1600, DPPY),
    # Later draws
    Case("m-DPP", M_DPP, D96, 120_000, DPPY, M),
    stored("m-DPP", M_DPP, D96, 120_000, DPPY, M),
    stored("DPP", DPP, D96, 20_000, DPPY),
    stored("m-DPP, 2,000 samples", M_DPP, D96, 2000, DPPY, M | {"n_samples": 2000}),
    Case("m-DPP, m = n / 2", M_DPP, matrix("float64"), 2000, Rival("DPPy", peers.dppy_projection), {}, inputs.half),
    stored("m-DPP, 2,000 chain steps", M_DPP, D96, 2000, DPPY, M | {"method": "mcmc", "steps": 2000}),
    stored("m-DPP, include 3", M_DPP, D96, 120_000, DPPY, M, some("include", 3)),
    stored("m-DPP, include 3, d = 384", M_DPP, D384, 20_000, DPPY, M, some("include", 3)),
    stored("m-DPP, exclude 500", M_DPP, D96, 120_000, DPPY, M, some("exclude", 500)),
    Case("m-DPP, scores", M_DPP, D96, 120_000, DPPY, M, scores),
    stored("m-DPP, n / 5 scored hits", M_DPP, D384, 5000, DPPY, M, scored_hits),
    stored("m-DPP, n / 5 hits, δ = 0.9", M_DPP, D384, 5000, DPPY, M | {"diversity": 0.9}, scored_hits),
    stored("m-DPP, n / 5 hits, no scores", M_DPP, D384, 5000, DPPY, M, inputs.hits),
    stored("DPP, n / 5 scored hits", DPP, D384, 5000, DPPY, {}, scored_hits, reason=SMALL_CALLS),
    # Carrying data
    cold("m-DPP", M_DPP, D96, 20_000, DPPY, M, via="JSON", reason=PARSING),
    Case("m-DPP", M_DPP, D96, 20_000, HASHING, M, via="JSON"),
    Case("m-DPP", M_DPP, D96, 40_000, HASHING, M, via="base64"),
    cold("Store a dataset", "datasets", D96, 20_000, _floor(floors.writing), via="JSON"),
    stored_cold("Prepare", "datasets/{id}/prepare", D96, 120_000, LEVERAGES, reason=ONE_BLOCK),
    # Probabilities
    cold("All inclusion probabilities", INCLUSION, D96, 120_000, LEVERAGES, M),
    stored("All inclusion probabilities", INCLUSION, D96, 120_000, LEVERAGES, M),
    stored("Chances of n / 5 scored hits", INCLUSION, D384, 5000, HITS, M, scored_hits, reason=SMALL_CALLS),
    stored(
        "m-DPP, n / 5 hits, with chances",
        M_DPP,
        D384,
        5000,
        HITS,
        M | {"with_probabilities": True},
        scored_hits,
        reason=SMALL_CALLS,
    ),
    Case("DPP, 200 triples' chances", INCLUSION, D96, 40_000, DETERMINANTS, {}, subsets(3)),
    stored("m-DPP, 200 triples' chances", INCLUSION, D96, 40_000, DETERMINANTS, M, subsets(3), reason=FOURIER_SUM),
    Case("200 log-probabilities", LOG, D96, 40_000, DETERMINANTS, M, subsets(12)),
    stored("200 log-probabilities", LOG, D96, 40_000, DETERMINANTS, M, subsets(12)),
    # Re-ranking
    cold("Re-rank", "rerank", D96, 20_000, PYVERSITY, M, scores),
    Case("Re-rank, gaussian", "rerank", D96, 20_000, PYVERSITY, _under(type="gaussian"), scores),
    stored("Re-rank n / 5 hits", "rerank", D384, 20_000, PYVERSITY, M, scored_hits, reason=FRAMEWORK),
    stored("Re-rank 30 lists of n / 5", "rerank/batch", D384, 5000, PYVERSITY, {}, inputs.queries, reason=FRAMEWORK),
    cold("Re-rank", "rerank", D384, 2000, PYVERSITY, M, scores, via="JSON", reason=PARSING),
    *(
        kind(f"Re-rank, {name}", "rerank", D384, 5000, PYVERSITY, M | {"strategy": name}, request, reason=reason)
        for name in ("coverage", "mmr")
        for kind, request, reason in [(cold, scores, READING), (stored, scored_hits, FRAMEWORK)]
    ),
    stored("Search and re-rank", "rerank", D384, 40_000, PYVERSITY, M, inputs.query_vector(384), reason=SCAN),
    *(
        kind("Evaluate 10 lists of n / 5", "rerank/evaluate", D384, 5000, GRID, M, inputs.judged_queries, reason=LISTS)
        for kind in (Case, stored)
    ),
    # Choosing items to label or keep
    *(kind("Select", "select", D96, 20_000, CENTRES, {"size": 60}, reason=TABLE) for kind in (cold, stored_cold)),
    command("Select", "select", D96, 20_000, CENTRES, {"size": 60}, reason=START_UP),
    cold(
        "Select, spread",
        "select",
        D96,
        20_000,
        PYVERSITY,
        {"size": 60, "goal": "spread"},
        reason="The peer stops at a greedy choice; swaps follow ours, and take about half the time at small n",
    ),
    *(
        kind("Deduplicate", "deduplicate", inputs.with_copies(96), 30_000, PAIRS, reason=SKETCHING)
        for kind in (cold, stored_cold)
    ),
    command("Deduplicate", "deduplicate", inputs.with_copies(96), 30_000, PAIRS, reason=START_UP),
    *(
        kind(
            "Estimate from n / 20", "estimate", D20, 40_000, NEIGHBOURS, {}, inputs.measured_sample, reason=SMALL_SAMPLE
        )
        for kind in (Case, stored)
    ),
    # Coresets, columns, graphs and learning
    cold("Coreset, k-means", "coreset", D20, 200_000, SKLEARN, CLUSTERS, reason=ORDERING),
    stored("Coreset, k-means", "coreset", D20, 200_000, SKLEARN, CLUSTERS),
    cold("Coreset, regression", "coreset", D20, 200_000, LEVERAGES, REGRESSION, inputs.targets, reason=ORDERING),
    cold("Column subset", "column-subset", D96, 120_000, GRAM, M, reason=SMALL_EIGH),
    stored_cold("Column subset", "column-subset", D96, 120_000, GRAM, M, reason=SMALL_EIGH),
    *(
        cold(f"Graph, {name}", SAMPLE_NODES, graph, 20_000, PYGSP, NODES | {"method": name})
        for name in ("spectral", "polynomial", "forest")
    ),
    stored("Graph, spectral", SAMPLE_NODES, graph, 20_000, PYGSP, NODES),
    *(
        kind("Reconstruct", RECONSTRUCT, graph, 20_000, PYGSP, BAND, inputs.measurements, reason=LANCZOS)
        for kind in (cold, stored_cold)
    ),
    cold("Fit n / 10 slates", "kernel/fit", D7, 6000, INVERSES, {}, inputs.slates),
    stored_cold("Fit n / 10 slates", "kernel/fit", D7, 6000, INVERSES, {}, inputs.slates),
    # Commands
    command("m-DPP", M_DPP, D96, 40_000, DPPY, M, reason=START_UP),
    command("Re-rank", "rerank", D96, 40_000, PYVERSITY, M, scores, reason=START_UP),
    command("Coreset, k-means", "coreset", D20, 120_000, SKLEARN, CLUSTERS, reason=START_UP),
    command("Graph, spectral", SAMPLE_NODES, graph, 20_000, PYGSP, NODES, reason=START_UP),
]
