"""Decompose a stored dataset ahead of traffic."""

from typing import Any

import numpy as np

from dppserve.errors import BeyondLimitsError
from dppserve_service.operations.context import Context
from dppserve_service.operations.graphs import plan_graph_prepare
from dppserve_service.operations.laws import ADVICE, Question, refuse_graph_fields
from dppserve_service.operations.plan import Plan
from dppserve_service.schemas.prepare import PrepareRequest
from dppserve_service.schemas.query import QueryFields


def plan_prepare(context: Context, request: PrepareRequest, id: str) -> Plan:
    dataset = context.datasets.open(id)
    if dataset.kind == "graph":
        return plan_graph_prepare(context, request, dataset)
    refuse_graph_fields(request.laplacian, request.component, dataset)
    question = Question.of(context, dataset, QueryFields.model_construct(kernel=request.kernel), request.size, None)

    def run() -> dict[str, Any]:
        law = question.law
        warms_a_draw = request.size is not None or dataset.kind == "marginal_kernel"
        drawn = law.draw(rng=0) if warms_a_draw else None  # The first draw prepares its route.
        try:
            spectrum = law.ensemble.spectrum if request.size is not None else law.target.whole_spectrum
        except BeyondLimitsError:
            if drawn is None:
                raise
            law.target.note(
                "The kernel is too large to decompose. Exact samples of this size are ready; probabilities are not."
            )
            return {"rank": None, "spectrum": []} | question.answer(drawn.method)
        with np.errstate(over="ignore"):
            eigenvalues = np.exp(spectrum.log_values)
        eigenvalues[: spectrum.n_certain] = np.inf
        return {"rank": spectrum.rank, "spectrum": eigenvalues} | question.answer("spectral")

    return Plan(question.law.probabilities_cost(), run, ADVICE)
