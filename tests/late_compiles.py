"""Warms up, runs many variants of every example, and prints the loops that were compiled or loaded only then."""

import gc
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from dppserve.errors import DppError
from dppserve.runtime.compiling import Loop
from dppserve_service.base.settings import Settings
from dppserve_service.operations.context import open_context
from dppserve_service.operations.table import OPERATIONS
from dppserve_service.operations.warm_up import in_both_precisions, warm_up
from dppserve_service.schemas.source import InlineFields

KERNELS = ["cosine", "linear", "gaussian", "laplacian", "matern32", "matern52", "jaccard"]
CHANGES = [
    {},
    *({"kernel": {"type": name}} for name in KERNELS),
    {"kernel": {"type": "polynomial", "degree": 2}},
    *({"kernel": {"type": "gaussian", "approximation": name, "rank": 16}} for name in ("fourier", "nystrom")),
    {"n_samples": 300},
    {"with_probabilities": True},
    {"with_metrics": True, "window": 2, "shown": ["4"]},
    {"include": ["0"], "exclude": ["1"]},
    {"subsets": [["0", "2"]]},
    {"size": None, "expected_size": 2},
    {"candidates": ["5", "0", "3", "2", "missing"], "scores": [5, 4, 3, 2, 1]},
    {"candidates": ["5", "0", "3", "2"], "scores": [5, 4, 3, 2], "with_probabilities": True},
    {"candidates": ["5", "0", "3", "2"], "scores": [5, 4, 3, 2], "min_relevance": 0.9},
    {"laplacian": "normalized", "component": "largest"},
]


def sources(example):
    """The example, and the same call on other data."""
    yield from in_both_precisions(example)
    rest = {name: example[name] for name in ("size", "objective", "nodes", "values") if name in example}
    rest |= {"subsets": [["0", "2"]]} if "subsets" in example else {}
    points = np.random.default_rng(0).random((600, 40))
    ring = {"sources": list(range(600)), "targets": [*range(1, 600), 0]}
    gram = points[:8] @ points[:8].T
    yield rest | {"graph": ring}
    yield from in_both_precisions(rest | {"kernel_matrix": gram.tolist()})
    yield rest | {"marginal_kernel": (gram / np.trace(gram)).tolist()}
    yield from in_both_precisions(rest | {"features": points[:60].tolist(), "quality": points[:60, 0].tolist()})
    yield from in_both_precisions(rest | {"features": points[:, :2].tolist()})


def choices(model):
    """One change for each value of the model's enumerated fields."""
    for name, field in model.model_json_schema()["properties"].items():
        for alternative in field.get("anyOf", [field]):
            yield from ({name: value} for value in alternative.get("enum", []))


def main(context):
    assert warm_up()
    loops = [each.dispatcher for each in gc.get_objects() if isinstance(each, Loop)]
    seen = {loop: len(loop.overloads) for loop in loops}
    late, answered = {}, 0

    def call(operation, body):
        nonlocal answered
        answer = None
        with suppress(DppError, ValidationError):
            answer = operation.plan(context, operation.request_model.model_validate(body)).run()
            answered += 1
        for loop in loops:
            if len(loop.overloads) > seen[loop]:
                seen[loop] = len(loop.overloads)
                late[f"{loop.__module__}.{loop.__name__} {seen[loop]}"] = (
                    operation.path + " " + repr({name: repr(value)[:60] for name, value in body.items()})
                )
        return answer

    operations = {operation.path: operation for operation in OPERATIONS}
    for operation in operations.values():
        if operation.writes or "{" in operation.path:
            continue
        changes = [*CHANGES, *choices(operation.request_model)]
        for body in sources(operation.examples[0]):
            data = {name: body[name] for name in body if name in InlineFields.model_fields}
            stored = {name: body[name] for name in body if name not in data}
            if described := call(operations["/v1/datasets"], data):
                call(operation, stored | {"dataset": described["id"]})
            for change in changes:
                if all(name in operation.request_model.model_fields for name in change):
                    call(operation, body | change)
    print(json.dumps({"late": late, "answered": answered}, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_context(Settings(data_dir=Path(folder))) as opened:
        main(opened)
