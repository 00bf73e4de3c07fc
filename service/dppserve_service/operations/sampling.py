"""Draw DPP and m-DPP samples."""

from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.laws.law import Law
from dppserve.runtime.arrays import Indices
from dppserve.runtime.cost import Cost
from dppserve.samplers.chains import chain_seconds
from dppserve.samplers.spectral import draw_seconds
from dppserve_service.operations.context import Context
from dppserve_service.operations.laws import ADVICE, Question, determinants_cost
from dppserve_service.operations.plan import Plan, choose_seed
from dppserve_service.operations.query import Query
from dppserve_service.operations.similarity import similarity_cost
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.sampling import DppSampleRequest, MDppSampleRequest, SampleFields

# A DPP's size shows only in its spectrum. It is priced at this many items at most, and the core checks the true cost.
_GUESSED_SIZE = 100


def plan_dpp(context: Context, request: DppSampleRequest) -> Plan:
    question = Question.of(context, open_source(context, request), request, None, request.expected_size)
    return _plan(question, request, None)


def plan_m_dpp(context: Context, request: MDppSampleRequest) -> Plan:
    question = Question.of(context, open_source(context, request), request, request.size, None)
    return _plan(question, request, request.chain)


def _plan(question: Question, request: SampleFields, chain: str | None) -> Plan:
    if request.method != "mcmc" and (chain is not None or request.steps is not None):
        raise InvalidInputError('chain and steps apply to method "mcmc" only; set it, or leave them out.')
    seed = choose_seed(request.seed)

    def run() -> dict[str, Any]:
        law = question.law
        answer: dict[str, Any] = {"seed": seed}
        if request.method == "mcmc":
            chains = law.sample_by_chain(request.n_samples, chain=chain, steps=request.steps, rng=seed)
            drawn, method, exact = list(chains.samples), "mcmc", False
            answer |= {"chain": chains.chain, "steps": chains.steps, "acceptance_rate": chains.acceptance_rate}
        else:
            drawn, method, exact = law.draw(request.n_samples, rng=seed)
        samples = _described(law, question.query, drawn, with_probabilities=request.with_probabilities)
        return {"samples": samples} | answer | question.answer(method, exact=exact)

    return Plan(_cost(question, request, chain), run, ADVICE)


def _cost(question: Question, request: SampleFields, chain: str | None) -> Cost:
    dataset, n_items = question.query.dataset, question.query.n_items
    cost, rank = question.spectrum_cost(None if request.with_probabilities else request.n_samples)
    if request.method == "mcmc":
        seconds = chain_seconds(
            n_items,
            dataset.dimension if dataset.kind == "features" else 1,
            size=question.conditions.size,
            expected_size=question.conditions.expected_size,
            chain=chain,
            steps=request.steps,
            n_samples=request.n_samples,
        )
        needed = (
            cost if request.with_probabilities else similarity_cost(question.context, dataset, request.kernel, n_items)
        )
        cost = needed + Cost(seconds + 2e-3, 64 * n_items)
    target = question.conditions.target_size
    size = min(rank, _GUESSED_SIZE if target is None else target)
    cost += Cost(request.n_samples * draw_seconds(size, rank), request.n_samples * (400 + 120 * size) + 64 * size**2)
    if request.with_probabilities:
        each = determinants_cost({int(size): 1}, question.query.dataset)
        cost += Cost(each.seconds * request.n_samples, each.bytes + 16 * rank * size)
    return cost


def _described(law: Law, query: Query, drawn: list[Indices], *, with_probabilities: bool) -> list[dict[str, Any]]:
    if query.scores is not None:
        ranks = np.concatenate([-query.scores, np.full(query.n_items - query.n_candidates, np.inf)])
        drawn = [sample[np.argsort(ranks[sample], kind="stable")] for sample in drawn]
    samples: list[dict[str, Any]] = [{"indices": query.indices_of(s), "ids": query.ids_of(s)} for s in drawn]
    if with_probabilities:
        for sample, log_probability, chances in zip(samples, *law.propensities(drawn), strict=True):
            sample |= {"log_probability": log_probability, "inclusion_probabilities": chances}
    return samples
