import os
import shutil
from contextlib import ExitStack, closing
from itertools import count

import pytest

from dppserve.runtime import one_blas_thread
from dppserve_service.base.limits import cores
from tests.servers import RedisServer, Server


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if any test is skipped")
    parser.addoption("--repin", action="store_true", help="write down the seeded answers in place of checking them")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests of timeouts and of durable writes mostly wait."""
    return cores() + 1


def pytest_collection_modifyitems(items):
    """Files that start servers take the longest, so they go first, and no process is left to finish one alone."""
    items.sort(key=lambda item: item.path.parent.name not in ("service", "tests"))


def pytest_sessionfinish(session):
    if session.config.getoption("--no-skips"):
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter.stats.get("skipped"):
            reporter.write_line("\nTests were skipped, and --no-skips allows none.", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _share_the_cores(request, monkeypatch):
    """While tests run side by side, BLAS gets one thread: more would spin as they wait for a core.

    Blocks still run on several threads, and a server that tests share keeps all of its own.
    """
    if "PYTEST_XDIST_WORKER" not in os.environ or request.node.get_closest_marker("blas_threads"):
        yield
        return
    import scipy.linalg  # noqa: F401  It has a BLAS of its own, which reads the variable as it is loaded.

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with one_blas_thread():
        yield


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real server with default settings, shared by the whole run."""
    with closing(Server(tmp_path_factory.mktemp("server"))) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture
def start_server(tmp_path):
    """`start_server(**settings)` gives a `Server` of this test's own."""
    numbers = count()
    with ExitStack() as servers:

        def start(**settings):
            return servers.enter_context(closing(Server(tmp_path / f"server-{next(numbers)}", **settings)))

        yield start


@pytest.fixture
def redis_server(tmp_path):
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server is not installed")
    server = RedisServer(tmp_path)
    yield server
    server.kill()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server. From here on, the AWS_* variables of this process and its servers lead to it."""
    from tests.buckets import WEED, S3Server

    if WEED is None:
        pytest.skip("SeaweedFS is not installed; .ci/install-seaweedfs does that")
    with closing(S3Server(tmp_path_factory.mktemp("s3"))) as server:
        os.environ.update(server.environment())
        yield server


@pytest.fixture(params=["folder", "bucket"])
def store_url(request):
    """Runs a test twice: with None, and with an empty prefix of a bucket."""
    return request.getfixturevalue("s3").new_url() if request.param == "bucket" else None


@pytest.fixture
def either_context(tmp_path, store_url):
    """`context`, on a data folder and then on a bucket."""
    from dppserve_service.base.settings import Settings
    from dppserve_service.operations.context import open_context

    with open_context(Settings(data_dir=tmp_path / "data", store_url=store_url)) as context:
        yield context


@pytest.fixture
def context(tmp_path):
    """A `Context` on an empty data folder, for calling operations with no server."""
    from dppserve_service.base.settings import Settings
    from dppserve_service.operations.context import open_context

    with open_context(Settings(data_dir=tmp_path / "data")) as context:
        yield context
