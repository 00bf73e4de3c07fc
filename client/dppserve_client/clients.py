"""What a client can ask for. Each call is written once, and bound as a plain or an awaited method."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

import httpx
from numpy.typing import ArrayLike

from dppserve_client import answers, fields, uploads
from dppserve_client.connection import AsyncConnection, Connection, Progress, segment
from dppserve_client.encoding import body_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Call = Coroutine[Any, Any, Result]

# Above the server's own deadline for a plain request, whose message says more than a timeout does.
_TIMEOUT = httpx.Timeout(600, connect=10)

#: Rows of features, or the id or name of a stored dataset. None if a field such as `kernel_matrix` is the source.
Data = ArrayLike | str | None


class SampleFields(fields.MDppSampleRequest, fields.DppSampleRequest, total=False):
    """`sample` serves both calls."""


class DatasetList(TypedDict):
    datasets: list[answers.DatasetInfo]
    damaged: list[str]


class call(Generic[Arguments, Result]):
    """Makes a coroutine function a plain method of `Client` and an awaited one of `AsyncClient`, with its types."""

    def __init__(self, function: Callable[Concatenate[Any, Arguments], Call[Result]]) -> None:
        self._function = function

    @overload
    def __get__(self, client: "Client", owner: Any) -> Callable[Arguments, Result]: ...

    @overload
    def __get__(self, client: "AsyncClient", owner: Any) -> Callable[Arguments, Call[Result]]: ...

    def __get__(self, client: Any, owner: Any) -> Any:
        if client is None:
            return self._function
        bound = self._function.__get__(client)
        return wraps(bound)(lambda *arguments, **keywords: client._server.run(bound(*arguments, **keywords)))


class Calls:
    _connection_class = Connection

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
        headers = httpx.Headers(httpx_options.get("headers"))
        if api_key:
            if not (api_key.isascii() and api_key.strip().isprintable()):  # httpx's own message would show the key.
                raise ValueError("The API key holds a character that a header cannot.")
            headers["Authorization"] = f"Bearer {api_key.strip()}"
        options = {"base_url": url, "timeout": _TIMEOUT} | httpx_options | {"headers": headers}
        self._server = self._connection_class(retry_seconds, progress, options)

    @call
    def sample(self, data: Data = None, **fields: Unpack[SampleFields]) -> Call[answers.SampleAnswer]:
        """Diverse subsets: of exactly `size` items (an m-DPP), or else of random size (a DPP)."""
        return self._compute("/v1/dpp/sample" if fields.get("size") is None else "/v1/m-dpp/sample", data, fields)

    @call
    def rerank(self, data: Data = None, **fields: Unpack[fields.RerankRequest]) -> Call[answers.RerankAnswer]:
        """A relevant and varied list, in display order."""
        return self._compute("/v1/rerank", data, fields)

    @call
    def select(self, data: Data = None, **fields: Unpack[fields.SelectRequest]) -> Call[answers.SelectAnswer]:
        """Items to label, test or keep: representative, or well spread."""
        return self._compute("/v1/select", data, fields)

    @call
    def deduplicate(
        self, data: Data = None, **fields: Unpack[fields.DeduplicateRequest]
    ) -> Call[answers.DeduplicateAnswer]:
        """The items that are left once near copies are dropped."""
        return self._compute("/v1/deduplicate", data, fields)

    @call
    def evaluate(self, data: Data = None, **fields: Unpack[fields.EvaluateRequest]) -> Call[answers.EvaluateAnswer]:
        """How each strategy and diversity does on judged `queries`, and which to use."""
        return self._compute("/v1/rerank/evaluate", data, fields)

    @call
    def coreset(self, data: Data = None, **fields: Unpack[fields.CoresetRequest]) -> Call[answers.CoresetAnswer]:
        """Weighted items that stand in for all the data."""
        return self._compute("/v1/coreset", data, fields)

    @call
    def estimate(self, data: Data = None, **fields: Unpack[fields.EstimateRequest]) -> Call[answers.EstimateAnswer]:
        """A mean and its interval, from values measured on a coreset."""
        return self._compute("/v1/estimate", data, fields)

    @call
    def graph_sample(
        self, data: str | None = None, **fields: Unpack[fields.GraphSampleRequest]
    ) -> Call[answers.GraphSampleAnswer]:
        """Nodes spread over a stored graph, or over `graph`."""
        return self._compute("/v1/graph/sample", data, fields)

    @call
    def post(self, path: str, data: Data = None, **fields: Any) -> Call[dict[str, Any]]:
        """Any call with a JSON body, such as `/v1/inclusion-probabilities`."""
        return self._compute(path, data, fields)

    @call
    def submit(self, path: str, data: Data = None, **fields: Any) -> Call[str]:
        """Start the call at `path` as a job, and return the job's id."""
        return self._server.submit(path, body_of(data, fields))

    @call
    def wait(self, job: str, *, timeout: float | None = None) -> Call[dict[str, Any]]:
        """A job's answer, or its error. After `timeout` seconds: `TimeoutError`, and the job goes on."""
        return self._server.wait(job, timeout)

    @call
    def cancel(self, job: str) -> Call[None]:
        """Stop a job, or remove a finished one."""
        return self._server.ask("DELETE", f"/v1/jobs/{segment(job)}")

    @call
    async def upload(
        self, features: ArrayLike | None = None, *, name: str | None = None, **fields: Unpack[fields.InlineFields]
    ) -> answers.DatasetInfo:
        """Store data, and point `name` at it. Features or a matrix that the server has already are not sent."""
        stored = await uploads.upload(self._server, features, fields)
        if name is not None:
            await self._server.ask("PUT", f"/v1/names/{segment(name)}", body_of(stored["id"], {}))
        return stored

    @call
    def upload_file(self, path: str | PathLike[str], **options: Any) -> Call[answers.UploadedDataset]:
        """Store a file. `options` are those of `/v1/datasets/upload`, such as `id_column`."""
        return uploads.upload_file(self._server, Path(path), options)

    @call
    async def datasets(self) -> DatasetList:
        """Every stored dataset."""
        found, after = DatasetList(datasets=[], damaged=[]), ""
        while after is not None:
            page = await self._server.ask("GET", "/v1/datasets", params={"after": after})
            found["datasets"] += page["datasets"]
            found["damaged"] += page["damaged"]
            after = page["next"]
        return found

    @call
    def dataset(self, dataset: str) -> Call[answers.DatasetInfo]:
        """Describe the dataset with this id or name."""
        return self._server.ask("GET", f"/v1/datasets/{segment(dataset)}")

    @call
    def rows(self, dataset: str, ids: Sequence[str]) -> Call[dict[str, Any]]:
        """These items' `rows`, with the `columns` of a file that was uploaded with `keep_rows`."""
        return self._compute("/v1/rows", dataset, {"ids": list(ids)})

    @call
    def delete_dataset(self, dataset: str) -> Call[None]:
        """Delete a dataset that no name points at."""
        return self._server.ask("DELETE", f"/v1/datasets/{segment(dataset)}")

    @call
    async def names(self) -> dict[str, str]:
        """Each name, and the id that it points at."""
        listed = await self._server.ask("GET", "/v1/names")
        return {entry["name"]: entry["dataset"] for entry in listed["names"]}

    @call
    async def set_name(self, name: str, dataset: str, *, if_dataset: str | None = None) -> None:
        """Point `name` at a dataset, atomically. With `if_dataset`, only if it points there now; "" means nowhere."""
        await self._server.ask("PUT", f"/v1/names/{segment(name)}", body_of(dataset, {"if_dataset": if_dataset}))

    @call
    def change(self, name: str, features: ArrayLike | None = None, **fields: Any) -> Call[dict[str, Any]]:
        """Upsert the items `ids`, with whole `features` or with only some columns, and `remove` others."""
        return self._server.ask("POST", f"/v1/names/{segment(name)}/changes", body_of(features, fields))

    @call
    def delete_name(self, name: str) -> Call[None]:
        """Delete a name and the versions that it replaced. The dataset that it points at stays."""
        return self._server.ask("DELETE", f"/v1/names/{segment(name)}")

    async def _compute(self, path: str, data: Data, fields: Mapping[str, Any]) -> Any:
        return await self._server.compute(path, body_of(data, fields))


class Client(Calls):
    """A connection to a dppserve server. Threads may share one."""

    def close(self) -> None:
        self._server.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(Calls):
    """`Client` for asyncio: the same methods, awaited."""

    _connection_class = AsyncConnection

    async def aclose(self) -> None:
        await self._server.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
