"""Wiring: what a server process opens when it starts, and closes when it stops."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from dppserve_service.base.metrics import start_counting
from dppserve_service.base.settings import Settings
from dppserve_service.operations.context import open_context
from dppserve_service.operations.job_runner import Runner
from dppserve_service.operations.warm_up import warm_up
from dppserve_service.process.tuning import keep_heap_small, tune_process
from dppserve_service.process.workspaces import Workspaces
from dppserve_service.web import openapi, playground, routes
from dppserve_service.web.dispatch import Dispatcher
from dppserve_service.web.gateway import Gateway
from dppserve_service.web.lanes import Lanes
from dppserve_service.web.telemetry import Telemetry

logger = logging.getLogger("dppserve")


def create_app() -> Gateway:
    """The ASGI application, with its settings from the environment."""
    settings = Settings()
    start_counting()

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        # FastAPI's own routes share these threads, and each upload holds one until it ends.
        current_default_thread_limiter().total_tokens += settings.max_heavy_queue
        keep_heap_small()
        with ExitStack() as opened:
            gateway.telemetry = opened.enter_context(closing(Telemetry(settings.access_log)))
            context = api.state.context = opened.enter_context(open_context(settings))
            workspaces = opened.enter_context(closing(Workspaces(settings)))
            lanes = opened.enter_context(closing(Lanes(settings)))
            dispatcher = gateway.dispatcher = api.state.dispatcher = Dispatcher(context, lanes, workspaces)
            arguments = settings, dispatcher, asyncio.get_running_loop()
            threading.Thread(target=_get_ready, args=arguments, name="warm-up", daemon=True).start()
            opened.enter_context(closing(Runner(context, workspaces, lanes.run_job, lambda: dispatcher.ready)))
            yield

    api = FastAPIOffline(docs_url=None, redoc_url=None, lifespan=lifespan)
    # openapi.py serves the schema, which also describes the operations that bypass FastAPI.
    api.router.routes[:] = [route for route in api.routes if getattr(route, "path", None) != api.openapi_url]
    routers = routes.router, playground.router, openapi.router
    for router in routers:
        api.include_router(router)
    gateway = Gateway(api, [route for router in routers for route in router.routes], settings)
    return gateway


def _get_ready(settings: Settings, dispatcher: Dispatcher, loop: asyncio.AbstractEventLoop) -> None:
    def start_serving() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(dispatcher.serving.set)

    def compiling() -> None:
        logger.info("Compiling the numerical code, once for this install. Until it is ready, requests are slow.")
        start_serving()

    try:
        # Below heavy work, so that what a request needs is compiled first.
        warm_up(compiling, settings.workers, niceness=19)
        logger.info("Ready.")
    finally:
        tune_process(settings)
        dispatcher.ready = True
        start_serving()
