"""Every setting. Each is also the environment variable DPPSERVE_<NAME>."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from dppserve_service.base import machine
from dppserve_service.base.limits import Limits

_PORT = 8000


def _split_at_commas(value: Any) -> Any:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


def _unless_service_link(value: Any) -> Any:
    """Kubernetes sets DPPSERVE_PORT to tcp://... in every pod beside a Service named dppserve."""
    return _PORT if isinstance(value, str) and value.startswith("tcp://") else value


_CommaSeparated = BeforeValidator(_split_at_commas)


class Settings(BaseSettings, Limits):
    model_config = SettingsConfigDict(env_prefix="DPPSERVE_", env_ignore_empty=True, hide_input_in_errors=True)

    host: str = Field("127.0.0.1", description="Address to listen on. Any but loopback needs keys.")
    port: Annotated[int, BeforeValidator(_unless_service_link)] = Field(
        _PORT, ge=0, le=65535, description="Port to listen on."
    )
    data_dir: Path = Field(Path("dppserve-data"), description="Folder for datasets, names and the disk cache.")
    store_url: str | None = Field(None, description="Keep datasets, names and jobs at s3://bucket/prefix.")
    ready_names: Annotated[tuple[str, ...], NoDecode, _CommaSeparated] = Field(
        (), description="Names whose datasets must be local and checked before `/readyz` says 200."
    )
    redis_url: str | None = Field(None, repr=False, description="Share decompositions through this Redis.")
    workers: int = Field(1, ge=1, description="Server processes.")
    dask_scheduler: str | None = Field(None, description="Run work on blocks of rows on this Dask cluster.")
    text_model: str | None = Field(
        None, description="A sentence encoder in ONNX form: a Hugging Face name or a folder."
    )
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode, _CommaSeparated] = Field(
        (), description="Bearer keys that may read and write."
    )
    read_only_keys: Annotated[tuple[SecretStr, ...], NoDecode, _CommaSeparated] = Field(
        (), description="Bearer keys that may compute and read, but not change what is stored."
    )
    allowed_hosts: Annotated[tuple[str, ...], NoDecode, _CommaSeparated] = Field(
        (), description="Host names admitted beside loopback's, in `Host` and `Origin`."
    )
    keep_alive_seconds: int = Field(75, ge=1, description="How long an idle connection stays open after an answer.")
    drain_seconds: float = Field(
        0, ge=0, allow_inf_nan=False, description="How long to go on serving after SIGTERM, while /readyz says 503."
    )
    access_log: bool = Field(True, description="Log one JSON line for each request.")

    @model_validator(mode="after")
    def _share_default_memory(self) -> Self:
        for name in {"memory_budget_bytes", "memory_cache_bytes"} - self.model_fields_set:
            setattr(self, name, getattr(self, name) // self.workers)
        return self

    @property
    def threads(self) -> int:
        """The cores that one worker may keep busy."""
        return max(1, machine.cores() // self.workers)
