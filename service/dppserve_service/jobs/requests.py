"""A validated request as files, and back."""

import time
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from dppserve_service.disk.folder import sync
from dppserve_service.jobs.files import MATRIX, REQUEST, JobFiles, Submission, digest_of


def save_request(call: str, parameters: dict[str, str], request: BaseModel, folder: Path) -> Submission:
    """Write the fields that were sent. A matrix that was parsed into an array is saved as one."""
    matrix = next((name for name, value in vars(request).items() if isinstance(value, np.ndarray)), None)
    if matrix is not None:
        np.save(folder / MATRIX, getattr(request, matrix), allow_pickle=False)
        request = request.model_copy(update={matrix: [[0.0]]})
    (folder / REQUEST).write_bytes(request.model_dump_json(exclude_unset=True, warnings=False).encode())
    digests = {}
    for path in folder.iterdir():
        sync(path)
        with path.open("rb") as file:
            digests[path.name] = digest_of(file)
    return Submission(call, parameters, getattr(request, "seed", None), time.time(), matrix, digests)


def load_request(job: JobFiles, submission: Submission, model: type[BaseModel]) -> BaseModel:
    with job.open(REQUEST, submission.digests[REQUEST]) as file:
        request = model.model_validate_json(file.read())
    if submission.matrix is None:
        return request
    with job.open(MATRIX, submission.digests[MATRIX]) as file:
        return request.model_copy(update={submission.matrix: np.load(file, allow_pickle=False)})
