"""Starts uvicorn."""

import math
import os
import shutil
import socket

import uvicorn
from pydantic import ValidationError

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import invalid_input
from dppserve_service.base.settings import Settings
from dppserve_service.web.access import keys_in_force

_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "dppserve_service.web.telemetry.JsonFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"dppserve": {"level": "INFO"}, "uvicorn.error": {"level": "INFO"}},
}


def serve() -> None:
    """Serve until a signal, with settings from the environment."""
    try:
        settings = Settings()
        settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        keys_in_force(settings)
    except ValidationError as error:
        raise InvalidInputError(f"A setting is unusable. {invalid_input(error.errors())}") from None
    except OSError as error:
        raise InvalidInputError(f"The data folder (data_dir) is unusable: {error}.") from None
    if settings.workers > 1:
        _share_metrics(settings)
    uvicorn.run(
        "dppserve_service.web.app:create_app",
        factory=True,
        host=settings.host,
        port=settings.port,
        workers=settings.workers,
        lifespan="on",
        http="dppserve_service.web.protocol:DecliningUpgrades",
        ws="none",
        log_config=_LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than the idle timeout of common proxies, which otherwise reuse a connection as it closes.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=math.ceil(settings.max_request_seconds),
        timeout_worker_healthcheck=math.ceil(settings.max_request_seconds) + 60,
    )


def _share_metrics(settings: Settings) -> None:
    """Give the workers an empty folder for their metrics. Replicas on one data folder each have their own."""
    folder = settings.data_dir.resolve() / "metrics" / f"{socket.gethostname()}-{settings.port}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
