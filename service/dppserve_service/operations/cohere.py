"""Re-rank texts for a client of Cohere's protocol."""

from typing import Any

import numpy as np

from dppserve import Kernel, rerank
from dppserve.reranking import rerank_cost
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan
from dppserve_service.process.text_model import text_model
from dppserve_service.schemas.cohere import CohereRerankRequest

_COSINE = Kernel("cosine")
_USUAL_DIMENSION = 768
# Each score is at least this share under the one before it. That shows in float32, where some clients keep scores.
_STEP = 1e-6


def plan(context: Context, request: CohereRerankRequest) -> Plan:
    model, documents = text_model(context.settings), request.documents
    strategy: Any = request.model if request.model in ("dpp", "mmr") else "coverage"
    size = min(request.top_n or len(documents), len(documents))

    def run() -> dict[str, Any]:
        notes: list[str] = []
        vectors = model.embed(documents, most_tokens=request.max_tokens_per_doc, notes=notes)
        cosines = vectors @ model.embed([request.query], notes=notes)[0]
        page = rerank(vectors, cosines, size, strategy=strategy, kernel=_COSINE)
        results, score = [], np.inf
        for index in page.indices.tolist():
            score = min(float(np.clip((1 + cosines[index]) / 2, _STEP, 1)), score * (1 - _STEP))
            results.append({"index": index, "relevance_score": score})
        return {"results": results, "meta": {"warnings": [*notes, *page.notes]}}

    ordering = rerank_cost(_COSINE, _USUAL_DIMENSION, len(documents), size, strategy)
    return Plan(model.cost([request.query, *documents]) + ordering, run, "Send fewer documents, or a smaller top_n.")
