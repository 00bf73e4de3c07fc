"""`POST /v2/rerank`, in the shape of Cohere's call of that name."""

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Count, Double, Int64, Model, Positive


class CohereRerankRequest(Model):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "model": "coverage",
                    "query": "jaguar",
                    "documents": ["The jaguar is a big cat.", "Jaguars are large cats.", "Jaguar makes cars."],
                    "top_n": 2,
                }
            ]
        }
    )

    model: str = Field("coverage", description="The strategy: `dpp` or `mmr`. Any other name means `coverage`.")
    query: str = Field(description="The search query.")
    documents: list[str] = Field(description="The texts to order.")
    top_n: Positive | None = Field(None, description="How many results. Default: all the documents.")
    max_tokens_per_doc: Positive | None = Field(
        None, description="Read no more of a document than this. The text model has a limit of its own."
    )
    priority: Int64 | None = Field(None, description="Accepted from Cohere's clients; it has no effect.")


class CohereResult(Model):
    index: Count = Field(description="The document's place in `documents`.")
    relevance_score: Double = Field(
        description="Within (0, 1], and strictly falling down the list: (1 + the cosine with the query) / 2, or just "
        "under the result before it if that is less."
    )


class CohereMeta(Model):
    warnings: list[str] = Field(description="Each repair or fallback, in a sentence.")


class CohereRerankAnswer(Model):
    results: list[CohereResult] = Field(description="In display order.")
    meta: CohereMeta = Field(description="Where Cohere's clients look for notes.")
