"""Starts uvicorn, in one process or several."""

import logging
import math
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import uvicorn
from prometheus_client.multiprocess import mark_process_dead
from pydantic import ValidationError
from uvicorn.config import STARTUP_FAILURE

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import invalid_input
from dppserve_service.base.settings import Settings
from dppserve_service.operations.context import require_usable
from dppserve_service.web.access import keys_in_force

_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "dppserve_service.web.telemetry.JsonFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"dppserve": {"level": "INFO"}, "uvicorn.error": {"level": "INFO"}},
}

logger = logging.getLogger("dppserve")


def serve() -> None:
    """Serve until a signal, with settings from the environment."""
    try:
        settings = Settings()
        require_usable(settings)
        keys_in_force(settings)
    except ValidationError as error:
        raise InvalidInputError(f"A setting is unusable. {invalid_input(error.errors())}") from None
    except OSError as error:
        raise InvalidInputError(f"The data folder (data_dir) is unusable: {error}.") from None
    # Each connection takes a file descriptor, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    config = uvicorn.Config(
        "dppserve_service.web.app:create_app",
        factory=True,
        host=settings.host,
        port=settings.port,
        lifespan="on",
        http="dppserve_service.web.protocol:Connection",
        ws="none",
        log_config=_LOGGING,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=settings.keep_alive_seconds,
        timeout_lame_duck=math.ceil(settings.drain_seconds),
        timeout_graceful_shutdown=math.ceil(settings.max_request_seconds),
    )
    if settings.workers == 1:
        _work(config, None)
    else:
        _share_metrics(settings)
        _supervise(config, settings.workers)


def _work(config: uvicorn.Config, sockets: list[socket.socket] | None) -> None:
    config.configure_logging()
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run(sockets)


def _supervise(config: uvicorn.Config, n_workers: int) -> None:
    """Keep `n_workers` running until a signal.

    uvicorn's own supervisor can miss a worker's death for minutes, and holds the port open during a shutdown.
    """
    listener, workers = config.bind_socket(), list[BaseProcess]()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            while len(workers) < n_workers:
                worker = multiprocessing.get_context("spawn").Process(target=_work, args=(config, [listener]))
                worker.start()
                workers.append(worker)
            wait([worker.sentinel for worker in workers])
            for dead in [worker for worker in workers if not worker.is_alive()]:
                workers.remove(dead)
                mark_process_dead(dead.pid)
                if dead.exitcode == STARTUP_FAILURE:
                    sys.exit(STARTUP_FAILURE)
                logger.error("Worker %s ended with status %s. Starting another.", dead.pid, dead.exitcode)
    except KeyboardInterrupt:
        pass
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        listener.close()  # The port stays open until the workers have closed it too.
        for each in workers:
            each.terminate()
        for each in workers:
            each.join()


def _share_metrics(settings: Settings) -> None:
    """Give the workers an empty folder for their metrics. Replicas on one data folder each have their own."""
    folder = settings.data_dir.resolve() / "metrics" / f"{socket.gethostname()}-{settings.port}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
