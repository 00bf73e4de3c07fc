"""Inclusion probabilities and log-probabilities."""

from collections import Counter
from typing import Any

import numpy as np

from dppserve.runtime.arrays import Floats
from dppserve.runtime.cost import Cost
from dppserve_service.operations.context import Context
from dppserve_service.operations.graphs import plan_graph_probabilities
from dppserve_service.operations.laws import ADVICE, Question, determinants_cost, refuse_graph_fields
from dppserve_service.operations.plan import Plan
from dppserve_service.operations.query import Query
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.probabilities import InclusionRequest, LogProbabilityRequest


def plan_inclusion(context: Context, request: InclusionRequest) -> Plan:
    dataset = open_source(context, request)
    if dataset.kind == "graph":
        return plan_graph_probabilities(context, request, dataset)
    refuse_graph_fields(request.laplacian, request.component, dataset)
    question = Question.of(context, dataset, request, request.size, request.expected_size)
    subsets, possible = question.subsets(request.subsets or [])
    saddlepoint = request.method == "saddlepoint" and request.size is not None

    def run() -> dict[str, Any]:
        law = question.law
        if request.subsets is None:
            probabilities = _per_candidate(question.query, law.inclusion_probabilities(saddlepoint=saddlepoint))
        else:
            probabilities = law.subset_probabilities(subsets, saddlepoint=saddlepoint) * possible
        answer = {"probabilities": probabilities, "expected_size": law.expected_size}
        return answer | question.answer("saddlepoint" if saddlepoint else "exact", exact=not saddlepoint)

    cost, rank = question.spectrum_cost()
    n, sizes = question.query.n_items, Counter(map(len, request.subsets or ()))
    cost += Cost(4e-9 * rank * (request.size or 0), 16 * rank * (request.size or 0))
    if request.subsets is None:
        turned = len(question.query.include) + len(question.query.exclude) > 0
        cost += Cost(n * (1e-7 + rank * (2e-9 + 6e-11 * rank * turned)), 40 * n)
    else:
        cost += determinants_cost(sizes, dataset) + Cost(
            sum(k * (3e-4 + 2e-8 * rank * min(s, rank) ** 2) for s, k in sizes.items())
        )
    return Plan(cost, run, ADVICE)


def plan_log_probability(context: Context, request: LogProbabilityRequest) -> Plan:
    question = Question.of(context, open_source(context, request), request, request.size, request.expected_size)
    subsets, possible = question.subsets(request.subsets)

    def run() -> dict[str, Any]:
        law = question.law
        log_probabilities = np.where(possible, law.log_probabilities(subsets), -np.inf)
        return {"log_probabilities": log_probabilities} | question.answer("exact")

    sizes = Counter(map(len, request.subsets))
    return Plan(question.spectrum_cost()[0] + determinants_cost(sizes, question.query.dataset), run, ADVICE)


def _per_candidate(query: Query, probabilities: Floats) -> Floats:
    if query.indices is None:
        return np.asarray(probabilities)
    spread = np.zeros(query.n_items + query.n_repeated)
    spread[query.indices] = probabilities
    return spread
