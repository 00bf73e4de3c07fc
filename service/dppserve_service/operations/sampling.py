"""Draw DPP and m-DPP samples."""

from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.laws import Law
from dppserve.runtime import Cost, Indices, announce
from dppserve_service.operations.context import Context
from dppserve_service.operations.laws import ADVICE, Question
from dppserve_service.operations.plan import Plan, answer_cost, choose_seed
from dppserve_service.operations.query import Query
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.sampling import DppSampleRequest, MDppSampleRequest, SampleFields

# Apart from its items, describing a sample costs as much as this many.
_ITEMS_A_SAMPLE = 20


def plan_dpp(context: Context, request: DppSampleRequest) -> Plan:
    question = Question.of(context, open_source(context, request), request, None, request.expected_size)
    return _plan(question, request, None)


def plan_m_dpp(context: Context, request: MDppSampleRequest) -> Plan:
    question = Question.of(context, open_source(context, request), request, request.size, None)
    return _plan(question, request, request.chain)


def _plan(question: Question, request: SampleFields, chain: str | None) -> Plan:
    if request.method != "mcmc" and (chain is not None or request.steps is not None):
        raise InvalidInputError('chain and steps apply to method "mcmc" only; set it, or leave them out.')
    law, query, seed = question.law, question.query, choose_seed(request.seed)

    def run() -> dict[str, Any]:
        answer: dict[str, Any] = {"seed": seed}
        if request.method == "mcmc":
            chains = law.sample_by_chain(request.n_samples, chain=chain, steps=request.steps, rng=seed)
            drawn, method, exact = list(chains.samples), "mcmc", False
            answer |= {"chain": chains.chain, "steps": chains.steps, "acceptance_rate": chains.acceptance_rate}
        else:
            drawn, method, exact = law.draw(request.n_samples, rng=seed, estimate=not request.with_probabilities)
        samples = _described(law, query, drawn, with_probabilities=request.with_probabilities)
        return {"samples": samples} | answer | question.answer(method, exact=exact)

    if request.method == "mcmc":
        cost = law.chain_cost(request.n_samples, chain=chain, steps=request.steps)
    else:
        cost = law.sampling_cost(request.n_samples)
    if request.with_probabilities:
        cost += law.probabilities_cost()
    n_items = request.n_samples * (question.conditions.target_size or 0)
    return Plan(cost + _answer_cost(query, request.n_samples, n_items), run, ADVICE)


def _answer_cost(query: Query, n_samples: int, n_items: float) -> Cost:
    return answer_cost(n_items + _ITEMS_A_SAMPLE * n_samples, query.dataset.id_bytes)


def _described(law: Law, query: Query, drawn: list[Indices], *, with_probabilities: bool) -> list[dict[str, Any]]:
    if len(drawn) > 1:  # A DPP's sizes show only now.
        announce("The answer", _answer_cost(query, len(drawn), sum(map(len, drawn))), "Ask for fewer samples.")
    if query.scores is not None:
        ranks = -query.scores
        if query.n_items > query.n_candidates:  # Included items that are no candidates come last.
            ranks = np.append(ranks, np.full(query.n_items - query.n_candidates, np.inf))
        drawn = [sample[ranks[sample].argsort(kind="stable")] for sample in drawn]
    pairs = zip(drawn, _ids(query, drawn), strict=True)
    samples: list[dict[str, Any]] = [{"indices": query.indices_of(sample), "ids": ids} for sample, ids in pairs]
    if with_probabilities:
        for sample, log_probability, chances in zip(samples, *law.propensities(drawn), strict=True):
            sample |= {"log_probability": log_probability, "inclusion_probabilities": chances}
    return samples


def _ids(query: Query, drawn: list[Indices]) -> list[list[str]]:
    """Each distinct id is made once, however many samples hold it."""
    if len(drawn) < 2:
        return [query.ids_of(sample) for sample in drawn]
    items = np.unique(np.concatenate(drawn))
    ids = np.array(query.ids_of(items), object)
    return [ids[items.searchsorted(sample)].tolist() for sample in drawn]
