"""Every setting. Each is also the environment variable DPPSERVE_<NAME>."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, SecretStr

from dppserve_service.base.limits import Limits, cores


def _split_at_commas(value: Any) -> Any:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


_Names = Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)]
_Keys = Annotated[tuple[SecretStr, ...], BeforeValidator(_split_at_commas)]


class Settings(Limits):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    host: str = Field("127.0.0.1", description="Address to listen on. Any but loopback needs keys.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on.")
    data_dir: Path = Field(Path("dppserve-data"), description="Folder for datasets, names and the disk cache.")
    store_url: str | None = Field(None, description="Keep datasets, names and jobs at s3://bucket/prefix.")
    ready_names: _Names = Field((), description="Names whose datasets must be local before `/readyz` says 200.")
    redis_url: str | None = Field(None, repr=False, description="Share decompositions through this Redis.")
    workers: int = Field(1, ge=1, description="Server processes.")
    dask_scheduler: str | None = Field(None, description="Run work on blocks of rows on this Dask cluster.")
    text_model: str | None = Field(None, description="An ONNX sentence encoder: a Hugging Face name or a folder.")
    api_keys: _Keys = Field((), description="Bearer keys that may read and write.")
    read_only_keys: _Keys = Field((), description="Bearer keys that may read and compute, but store nothing.")
    allowed_hosts: _Names = Field((), description="Host names admitted beside loopback's, in `Host` and `Origin`.")
    keep_alive_seconds: int = Field(75, ge=1, description="How long an idle connection stays open after an answer.")
    drain_seconds: float = Field(
        0, ge=0, allow_inf_nan=False, description="How long to go on serving after SIGTERM, while /readyz says 503."
    )
    access_log: bool = Field(True, description="Log one JSON line for each request.")

    def __init__(self, **given: Any) -> None:
        variables = {name.upper(): value for name, value in os.environ.items()}
        found = {name: value for name in Settings.model_fields if (value := variables.get(f"DPPSERVE_{name.upper()}"))}
        if found.get("port", "").startswith("tcp://"):  # Kubernetes sets this beside a Service named dppserve.
            del found["port"]
        super().__init__(**found | given)
        for name in {"memory_budget_bytes", "memory_cache_bytes"} - self.model_fields_set:
            setattr(self, name, getattr(self, name) // self.workers)

    @property
    def threads(self) -> int:
        """The cores that one worker may keep busy."""
        return max(1, cores() // self.workers)
