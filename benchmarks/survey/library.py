"""The library's calls for each operation. Like a server, each keeps what does not depend on the request."""

from collections.abc import Callable
from functools import cache

import numpy as np

from benchmarks.survey.inputs import Fields
from dppserve import DPP, JudgedQuery, Judgment, Kernel, deduplicate, estimate, evaluate, select
from dppserve.coresets import ColumnSelector, coreset
from dppserve.graphs.band import Band
from dppserve.graphs.forest import Forest
from dppserve.graphs.graph import Graph
from dppserve.graphs.reconstruction import reconstruct
from dppserve.kernels import Similarity
from dppserve.laws.law import Law
from dppserve.learning.fitting import fit_kernel
from dppserve.learning.observations import Observation
from dppserve.reranking import rerank

# Given the data and the fields that never change, a function of the fields that change with each request.
Solver = Callable[[Fields], Callable[[Fields], object]]

GRAPH_METHODS = {"spectral": Band.of_graph, "polynomial": Band.of_filtered_signals, "forest": Forest.of_graph}


def _only(fields: Fields, *names: str) -> Fields:
    return {name: fields[name] for name in names if name in fields}


def _kernel(fields: Fields) -> Kernel:
    return Kernel(**fields.get("kernel", {}))


def _dpp(fields: Fields) -> DPP:
    if "marginal_kernel" in fields:
        return DPP.of_marginal_kernel(fields["marginal_kernel"])
    if "kernel_matrix" in fields:
        return DPP.of_matrix(fields["kernel_matrix"])
    return DPP.of_features(fields["features"], _kernel(fields), **_only(fields, "scores", "diversity"))


def _of_law(answer: Callable[[Law, Fields], object]) -> Solver:
    def solver(fixed: Fields) -> Callable[[Fields], object]:
        kept = cache(lambda: _dpp(fixed))

        def solve(request: Fields) -> object:
            fields = fixed | request
            dpp = _dpp(fields) if "scores" in request else kept()
            return answer(dpp.law(**_only(fields, "size", "expected_size", "include", "exclude")), fields)

        return solve

    return solver


def _sample(law: Law, fields: Fields) -> object:
    if fields.get("method") == "mcmc":
        return law.sample_by_chain(steps=fields["steps"])
    return law.sample(fields.get("n_samples", 1))


def _inclusion(law: Law, fields: Fields) -> object:
    return law.subset_probabilities(fields["subsets"]) if "subsets" in fields else law.inclusion_probabilities()


def _rerank(fixed: Fields) -> Callable[[Fields], object]:
    similarity = cache(lambda: Similarity.of_features(fixed["features"], _kernel(fixed)))
    return lambda request: rerank(
        similarity(), request["scores"], **_only(fixed, "size", "diversity", "window", "strategy")
    )


def _evaluate(fixed: Fields) -> Callable[[Fields], object]:
    def judged(query: Fields) -> JudgedQuery:
        judgments = [Judgment(place, each["gain"], each["intents"]) for place, each in enumerate(query["judgments"])]
        return JudgedQuery(fixed["features"][query["candidates"]], query["scores"], judgments)

    return lambda request: evaluate(map(judged, request["queries"]), fixed["size"])


def _coreset(fixed: Fields) -> Callable[[Fields], object]:
    settings = _only(fixed, "objective", "clusters", "method")
    return lambda request: coreset(fixed["features"], fixed["size"], **settings, **request)


def _graph_sample(fixed: Fields) -> Callable[[Fields], object]:
    method = GRAPH_METHODS[fixed.get("method", "spectral")]
    sampler = cache(lambda: method(Graph.of_edges(**fixed["graph"]), fixed["size"]))
    return lambda _: sampler().sample()


def _reconstruct(fixed: Fields) -> Callable[[Fields], object]:
    band = cache(lambda: Band.of_graph(Graph.of_edges(**fixed["graph"]), fixed["bandwidth"]))
    return lambda request: reconstruct(band(), request["nodes"], request["values"])


def _fit(fixed: Fields) -> Callable[[Fields], object]:
    def solve(request: Fields) -> object:
        seen = [Observation(np.arange(len(each["chosen"])), each["candidates"]) for each in request["observations"]]
        return fit_kernel(Similarity.of_features(fixed["features"]), seen, quality_features=fixed["features"])

    return solve


SOLVERS: dict[str, Solver] = {
    "m-dpp/sample": _of_law(_sample),
    "dpp/sample": _of_law(_sample),
    "inclusion-probabilities": _of_law(_inclusion),
    "log-probability": _of_law(lambda law, fields: law.log_probabilities(fields["subsets"])),
    "rerank": _rerank,
    "rerank/evaluate": _evaluate,
    "select": lambda fixed: lambda _: select(fixed["features"], **_only(fixed, "size", "goal")),
    "deduplicate": lambda fixed: lambda _: deduplicate(fixed["features"]),
    "coreset": _coreset,
    "estimate": lambda fixed: lambda request: estimate(fixed["features"], **request),
    "column-subset": lambda fixed: lambda _: ColumnSelector.of(fixed["features"]).sample(fixed["size"]),
    "graph/sample": _graph_sample,
    "graph/reconstruct": _reconstruct,
    "kernel/fit": _fit,
}
