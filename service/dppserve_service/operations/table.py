"""Every call with a JSON body. The gateway, jobs, warm-up, OpenAPI schema and command line all read this table.

A row names its code, and loads it on first use, so that a command imports one call and not all of them.
"""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial  # noqa: TID251  Its one lock is held only for an import.
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pydantic import BaseModel

    from dppserve_service.operations.plan import Planner


class Code(NamedTuple):
    """A function in `operations/<module>.py`, and its two models in `schemas/<module>.py`."""

    module: str
    plan: str
    request: str
    answer: str


@dataclass(frozen=True)
class Operation:
    """A call that is answered by `plan(context, request, **path_parameters).run()`.

    One that `writes` changes what is stored: it needs a read-write key and never runs on the event loop. Any other
    under /v1 can also run as a job. `command` is an example of its use on the command line, starting with its name.
    """

    path: str
    operation_id: str
    summary: str
    code: Code
    _: KW_ONLY
    command: str = ""
    method: str = "POST"
    status: int = 200
    writes: bool = False

    @cached_property
    def plan(self) -> "Planner":
        """The call's own plan, within the steps that all calls share."""
        own = _load(f"operations.{self.code.module}:{self.code.plan}")
        plan = partial(_load("operations.texts:plan_with_texts"), own)
        if self.writes or "dataset" not in self.answer_model.model_fields:
            return plan
        return partial(_load("operations.context:plan_on_one_version"), plan)

    @cached_property
    def request_model(self) -> type["BaseModel"]:
        return _load(f"schemas.{self.code.module}:{self.code.request}")

    @property
    def answer_model(self) -> type["BaseModel"]:
        return _load(f"schemas.{self.code.module}:{self.code.answer}")

    @property
    def examples(self) -> list[dict[str, Any]]:
        """Request bodies that run on an empty server."""
        extra: Any = self.request_model.model_config.get("json_schema_extra") or {}
        return list(extra.get("examples", []))


@dataclass(frozen=True, kw_only=True)
class JobSubmission(Operation):
    """Queues `call`, which takes the same request."""

    call: Operation

    @classmethod
    def of(cls, call: Operation) -> "JobSubmission":
        path, name = "/v1/jobs" + call.path.removeprefix("/v1"), call.operation_id
        summary = f"{call.summary}, as a job"
        return cls(path, f"submit{name[0].upper()}{name[1:]}", summary, call.code, status=202, writes=True, call=call)

    @cached_property
    def plan(self) -> "Planner":
        return partial(_load("operations.jobs:plan_submit"), self.call.path, self.call.plan)

    @property
    def answer_model(self) -> type["BaseModel"]:
        return _load("schemas.jobs:job_of")(self.call.answer_model)


def _load(name: str) -> Any:
    return resolve_name(f"dppserve_service.{name}")


OPERATIONS = [
    Operation(
        "/v1/rerank",
        "rerank",
        "Order scored candidates so that the list is relevant and varied",
        Code("rerank", "plan", "RerankRequest", "RerankAnswer"),
        command="rerank hits.csv --diversity 0.3 --caps brand=2",
    ),
    Operation(
        "/v1/rerank/batch",
        "rerankBatch",
        "Re-rank many lists against one source",
        Code("rerank", "plan_batch", "RerankBatchRequest", "RerankBatchAnswer"),
    ),
    Operation(
        "/v2/rerank",
        "rerankForCohere",
        "Re-rank texts, for a client of Cohere's protocol",
        Code("cohere", "plan", "CohereRerankRequest", "CohereRerankAnswer"),
    ),
    Operation(
        "/v1/select",
        "select",
        "Choose items to label, test or keep",
        Code("selection", "plan_select", "SelectRequest", "SelectAnswer"),
        command="select items.csv --size 100",
    ),
    Operation(
        "/v1/deduplicate",
        "deduplicate",
        "Drop near copies",
        Code("selection", "plan_deduplicate", "DeduplicateRequest", "DeduplicateAnswer"),
        command="deduplicate items.csv --max-similarity 0.9",
    ),
    Operation(
        "/v1/rerank/evaluate",
        "evaluateReranking",
        "Choose a strategy and a diversity from judged queries",
        Code("evaluation", "plan", "EvaluateRequest", "EvaluateAnswer"),
        command="evaluate items.csv --queries judged.jsonl",
    ),
    Operation(
        "/v1/m-dpp/sample",
        "sampleMDpp",
        "Draw diverse subsets of a fixed size",
        Code("sampling", "plan_m_dpp", "MDppSampleRequest", "SampleAnswer"),
        command="sample items.csv --size 10 --columns x,y",
    ),
    Operation(
        "/v1/dpp/sample",
        "sampleDpp",
        "Draw diverse subsets of random size",
        Code("sampling", "plan_dpp", "DppSampleRequest", "SampleAnswer"),
        command="sample items.csv --expected-size 10",
    ),
    Operation(
        "/v1/inclusion-probabilities",
        "inclusionProbabilities",
        "The chance that a sample holds each item or subset",
        Code("probabilities", "plan_inclusion", "InclusionRequest", "InclusionAnswer"),
    ),
    Operation(
        "/v1/log-probability",
        "logProbability",
        "The chance of drawing exactly each subset",
        Code("probabilities", "plan_log_probability", "LogProbabilityRequest", "LogProbabilityAnswer"),
    ),
    Operation(
        "/v1/kernel/fit",
        "fitKernel",
        "Fit a kernel to observed subsets",
        Code("learning", "plan", "FitRequest", "FitAnswer"),
    ),
    Operation(
        "/v1/coreset",
        "coreset",
        "Draw weighted samples that stand in for all the data",
        Code("coreset", "plan", "CoresetRequest", "CoresetAnswer"),
        command="coreset items.csv --size 100 --clusters 5",
    ),
    Operation(
        "/v1/estimate",
        "estimate",
        "Turn values measured on a coreset into a mean and its interval",
        Code("coreset", "plan_estimate", "EstimateRequest", "EstimateAnswer"),
        command="estimate items.csv --measured measured.csv",
    ),
    Operation(
        "/v1/column-subset",
        "columnSubset",
        "Choose columns for a low-rank approximation",
        Code("coreset", "plan_column_subset", "ColumnSubsetRequest", "ColumnSubsetAnswer"),
    ),
    Operation(
        "/v1/graph/sample",
        "sampleGraph",
        "Sample nodes of a graph",
        Code("graphs", "plan_sample", "GraphSampleRequest", "GraphSampleAnswer"),
        command="graph-sample edges.csv --size 10",
    ),
    Operation(
        "/v1/graph/reconstruct",
        "reconstructSignal",
        "Rebuild a smooth signal from its values at a few nodes",
        Code("graphs", "plan_reconstruct", "ReconstructRequest", "ReconstructAnswer"),
    ),
    Operation(
        "/v1/datasets",
        "createDataset",
        "Store inline data",
        Code("datasets", "plan", "DatasetRequest", "DatasetInfo"),
        status=201,
        writes=True,
    ),
    Operation(
        "/v1/datasets/{id}/prepare",
        "prepare",
        "Decompose a dataset ahead of traffic",
        Code("prepare", "plan_prepare", "PrepareRequest", "PrepareAnswer"),
    ),
    Operation(
        "/v1/rows",
        "rows",
        "Give chosen items back with all their columns",
        Code("datasets", "plan_rows", "RowsRequest", "RowsAnswer"),
    ),
    Operation(
        "/v1/layout",
        "layOut",
        "Place items in two dimensions, to draw them",
        Code("layout", "plan", "LayoutRequest", "LayoutAnswer"),
    ),
    Operation(
        "/v1/names/{name}",
        "setName",
        "Point a name at a dataset",
        Code("names", "plan_point", "NameRequest", "NameInfo"),
        method="PUT",
        writes=True,
    ),
    Operation(
        "/v1/names/{name}/changes",
        "changeItems",
        "Upsert and remove items, and move the name to the new version",
        Code("names", "plan_change", "ChangeRequest", "ChangeAnswer"),
        writes=True,
    ),
]
JOB_SUBMISSIONS = [JobSubmission.of(call) for call in OPERATIONS if call.path.startswith("/v1/") and not call.writes]
