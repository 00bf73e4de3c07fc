"""What a client can ask for."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import httpx
from numpy.typing import ArrayLike

from dppserve_client import answers, fields, jobs, storing
from dppserve_client.binding import call
from dppserve_client.encoding import body_of
from dppserve_client.errors import InvalidRequestError
from dppserve_client.flows import Flow, Progress, Request, exchange, segment

# Above the server's own deadline for a plain request, whose message says more than a timeout does.
_TIMEOUT = httpx.Timeout(600, connect=10)

#: Rows of features, or the id or name of a stored dataset. None if a field such as `kernel_matrix` is the source.
Data = ArrayLike | str | None


class SampleFields(fields.MDppSampleRequest, fields.DppSampleRequest, total=False):
    """`sample` serves both calls."""


class Calls(ABC):
    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        retry_seconds: float = 30,
        progress: Progress | None = None,
        **httpx_options: Any,
    ) -> None:
        """A busy server is asked again for up to `retry_seconds`. `progress` hears of uploads and jobs."""
        self._retry_seconds, self._progress = retry_seconds, progress
        headers = httpx.Headers(httpx_options.get("headers"))
        if api_key:
            if not (api_key.isascii() and api_key.strip().isprintable()):  # httpx's own message would show the key.
                raise ValueError("The API key holds a character that a header cannot.")
            headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._connect({"base_url": url, "timeout": _TIMEOUT} | httpx_options | {"headers": headers})

    @abstractmethod
    def _connect(self, options: dict[str, Any]) -> None: ...

    @call
    def sample(self, data: Data = None, **fields: Unpack[SampleFields]) -> Flow[answers.SampleAnswer]:
        """Diverse subsets: of exactly `size` items (an m-DPP), or else of random size (a DPP)."""
        return self._compute("/v1/dpp/sample" if fields.get("size") is None else "/v1/m-dpp/sample", data, fields)

    @call
    def rerank(self, data: Data = None, **fields: Unpack[fields.RerankRequest]) -> Flow[answers.RerankAnswer]:
        """A relevant and varied list, in display order."""
        return self._compute("/v1/rerank", data, fields)

    @call
    def select(self, data: Data = None, **fields: Unpack[fields.SelectRequest]) -> Flow[answers.SelectAnswer]:
        """Items to label, test or keep: representative, or well spread."""
        return self._compute("/v1/select", data, fields)

    @call
    def deduplicate(
        self, data: Data = None, **fields: Unpack[fields.DeduplicateRequest]
    ) -> Flow[answers.DeduplicateAnswer]:
        """The items that are left once near copies are dropped."""
        return self._compute("/v1/deduplicate", data, fields)

    @call
    def evaluate(self, data: Data = None, **fields: Unpack[fields.EvaluateRequest]) -> Flow[answers.EvaluateAnswer]:
        """How each strategy and diversity does on judged `queries`, and which to use."""
        return self._compute("/v1/rerank/evaluate", data, fields)

    @call
    def coreset(self, data: Data = None, **fields: Unpack[fields.CoresetRequest]) -> Flow[answers.CoresetAnswer]:
        """Weighted items that stand in for all the data."""
        return self._compute("/v1/coreset", data, fields)

    @call
    def estimate(self, data: Data = None, **fields: Unpack[fields.EstimateRequest]) -> Flow[answers.EstimateAnswer]:
        """A mean and its interval, from values measured on a coreset."""
        return self._compute("/v1/estimate", data, fields)

    @call
    def graph_sample(
        self, data: str | None = None, **fields: Unpack[fields.GraphSampleRequest]
    ) -> Flow[answers.GraphSampleAnswer]:
        """Nodes spread over a stored graph, or over `graph`."""
        return self._compute("/v1/graph/sample", data, fields)

    @call
    def post(self, path: str, data: Data = None, **fields: Any) -> Flow[dict[str, Any]]:
        """Any call with a JSON body, such as `/v1/inclusion-probabilities`."""
        return self._compute(path, data, fields)

    @call
    def submit(self, path: str, data: Data = None, **fields: Any) -> Flow[str]:
        """Start the call at `path` as a job, and return the job's id."""
        return jobs.submit(self._ask, path, body_of(data, fields))

    @call
    def wait(self, job: str, *, timeout: float | None = None) -> Flow[dict[str, Any]]:
        """A job's answer, or its error. After `timeout` seconds: `TimeoutError`, and the job goes on."""
        return jobs.wait(self._ask, job, self._progress, timeout)

    @call
    def cancel(self, job: str) -> Flow[None]:
        """Stop a job, or remove a finished one."""
        return jobs.cancel(self._ask, job)

    @call
    def upload(
        self, features: ArrayLike | None = None, **fields: Unpack[fields.InlineFields]
    ) -> Flow[answers.DatasetInfo]:
        """Store data. Features or a matrix that the server has already are not sent."""
        return storing.upload(self._ask, features, fields)

    @call
    def upload_file(self, path: str | PathLike[str], **options: Any) -> Flow[answers.UploadedDataset]:
        """Store an .npy, CSV or Parquet file. `options` are those of `/v1/datasets/upload`, such as `id_column`."""
        return storing.upload_file(self._ask, Path(path), options)

    @call
    def datasets(self) -> Flow[storing.DatasetList]:
        """Every stored dataset."""
        return storing.list_all(self._ask)

    @call
    def dataset(self, dataset: str) -> Flow[answers.DatasetInfo]:
        """Describe the dataset with this id or name."""
        return self._ask(Request("GET", f"/v1/datasets/{segment(dataset)}"))

    @call
    def rows(self, dataset: str, ids: Sequence[str]) -> Flow[dict[str, Any]]:
        """These items' `rows`, with the `columns` of a file that was uploaded with `keep_rows`."""
        return self._compute("/v1/rows", dataset, {"ids": list(ids)})

    @call
    def delete_dataset(self, dataset: str) -> Flow[None]:
        """Delete a dataset that no name points at."""
        return self._ask(Request("DELETE", f"/v1/datasets/{segment(dataset)}"))

    @call
    def names(self) -> Flow[dict[str, str]]:
        """Each name, and the id that it points at."""
        listed = yield from self._ask(Request("GET", "/v1/names"))
        return {entry["name"]: entry["dataset"] for entry in listed["names"]}

    @call
    def set_name(self, name: str, dataset: str, *, if_dataset: str | None = None) -> Flow[None]:
        """Point `name` at a dataset, atomically. With `if_dataset`, only if it points there now; "" means nowhere."""
        yield from self._ask(Request("PUT", f"/v1/names/{segment(name)}", body_of(dataset, {"if_dataset": if_dataset})))

    @call
    def change(self, name: str, features: ArrayLike | None = None, **fields: Any) -> Flow[dict[str, Any]]:
        """Upsert the items `ids`, with whole `features` or with only some columns, and `remove` others."""
        return self._ask(Request("POST", f"/v1/names/{segment(name)}/changes", body_of(features, fields)))

    @call
    def delete_name(self, name: str) -> Flow[None]:
        """Delete a name and the versions that it replaced. The dataset that it points at stays."""
        return self._ask(Request("DELETE", f"/v1/names/{segment(name)}"))

    def _ask(self, request: Request) -> Flow[Any]:
        return exchange(request, self._retry_seconds)

    def _compute(self, path: str, data: Data, fields: Mapping[str, Any]) -> Flow[Any]:
        body = body_of(data, fields)
        try:
            return (yield from self._ask(Request("POST", path, body)))
        except InvalidRequestError as error:
            if error.code != jobs.NEEDS_JOB:
                raise
        return (yield from jobs.run(self._ask, path, body, self._progress))
