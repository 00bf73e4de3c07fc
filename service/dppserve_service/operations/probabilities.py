"""Inclusion probabilities and log-probabilities."""

from typing import Any

import numpy as np

from dppserve_service.operations.context import Context
from dppserve_service.operations.graphs import plan_graph_probabilities
from dppserve_service.operations.laws import ADVICE, Question, refuse_graph_fields
from dppserve_service.operations.plan import Plan, answer_cost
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
        law, query = question.law, question.query
        if request.subsets is None:
            probabilities = np.asarray(law.inclusion_probabilities(saddlepoint=saddlepoint))
            if query.indices is not None:  # One for each candidate that was sent.
                probabilities = np.asarray(np.bincount(query.indices, probabilities, query.n_sent), float)
        else:
            probabilities = law.subset_probabilities(subsets, saddlepoint=saddlepoint) * possible
        answer = {"probabilities": probabilities, "expected_size": law.expected_size}
        return answer | question.answer("saddlepoint" if saddlepoint else "exact", exact=not saddlepoint)

    n_numbers = question.query.n_items if request.subsets is None else subsets.n_sets
    return Plan(question.law.probabilities_cost() + answer_cost(n_numbers, 0), run, ADVICE)


def plan_log_probability(context: Context, request: LogProbabilityRequest) -> Plan:
    question = Question.of(context, open_source(context, request), request, request.size, request.expected_size)
    subsets, possible = question.subsets(request.subsets)

    def run() -> dict[str, Any]:
        log_probabilities = np.where(possible, question.law.log_probabilities(subsets), -np.inf)
        return {"log_probabilities": log_probabilities} | question.answer("exact")

    return Plan(question.law.probabilities_cost() + answer_cost(subsets.n_sets, 0), run, ADVICE)
