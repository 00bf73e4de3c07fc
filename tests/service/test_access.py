import json
import stat
from contextlib import closing

import pytest

from dppserve_service.base import limits
from dppserve_service.base.errors import UnauthorizedError
from dppserve_service.base.settings import Settings
from dppserve_service.web.access import Access
from dppserve_service.web.exchange import Exchange
from tests.proxy import nginx
from tests.servers import Server, wait_until

WRITER, READER = "writer-secret", "reader-secret"


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    settings = {"api_keys": f"spare, {WRITER}", "read_only_keys": READER, "allowed_hosts": "proxy.test"}
    with closing(Server(tmp_path_factory.mktemp("keyed"), **settings)) as server:
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def exchange(**headers):
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    return Exchange({"headers": pairs, "path": "/v1/datasets", "http_version": "1.1"})


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("host", "localhost:8000", 200),
        ("host", "[::1]:8000", 200),
        ("host", "PROXY.test:443", 200),
        ("host", "other.test", 403),
        ("host", "localhost.other.test", 403),
        ("host", "other.test@localhost", 403),
        ("host", "[", 403),
        ("origin", "http://127.0.0.1:8000", 200),
        ("origin", "https://proxy.test", 200),
        ("origin", "https://other.test", 403),
        ("origin", "null", 403),
    ],
)
def test_loopback_refuses_foreign_hosts_and_origins(keyed, header, value, status):
    headers = {header: value, **bearer(WRITER)}
    assert keyed.client.get("/v1/datasets", headers=headers).status_code == status
    assert keyed.client.post("/v1/datasets", json={"features": [[1]]}, headers=headers).status_code in (
        status,
        status + 1,
    )


def test_the_default_server_needs_no_key_but_checks_the_host(client):
    assert client.get("/v1/datasets").status_code == 200
    assert "allowed_hosts" in client.get("/v1/datasets", headers={"host": "other.test"}).json()["detail"]


@pytest.mark.parametrize(
    "header", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Prefix", "X-Real-IP", "Via"]
)
def test_a_proxys_header_needs_a_server_with_a_key(client, keyed, header):
    refusal = client.get("/v1/datasets", headers={header: "a"})
    assert refusal.status_code == 403
    assert header.lower() in refusal.json()["detail"].lower()
    assert keyed.client.get("/v1/datasets", headers={header: "a", **bearer(READER)}).status_code == 200


def test_a_bare_nginx_exposes_nothing_of_a_server_with_no_key(server, keyed, tmp_path):
    stored = server.client.post("/v1/datasets", json={"features": [[1], [7]]}).json()["id"]
    with nginx(tmp_path, f"location / {{ proxy_pass {server.url}; }}") as proxy:
        for refusal in (
            proxy.get("/v1/datasets"),
            proxy.get("/metrics"),
            proxy.post("/v1/rerank", json={"dataset": stored}),
            proxy.delete(f"/v1/datasets/{stored}"),
        ):
            assert refusal.status_code == 403
            assert "proxy" in refusal.json()["detail"] and "api_keys" in refusal.json()["detail"]
        assert proxy.get("/readyz").status_code == 200
    assert server.client.get(f"/v1/datasets/{stored}").status_code == 200
    with nginx(tmp_path, f"location / {{ proxy_pass {keyed.url}; }}") as proxy:
        assert proxy.get("/v1/datasets").status_code == 401
        assert proxy.get("/v1/datasets", headers=bearer(READER)).status_code == 200


def test_every_data_call_needs_a_key(keyed):
    paths = keyed.client.get("/openapi.json").json()["paths"]
    calls = [(method, path) for path in paths for method in paths[path]] + [("get", "/metrics")]
    wrong = [{}, bearer(WRITER[:-1]), {"authorization": f"Basic {WRITER}"}, {"authorization": "Bearer"}]
    for headers in wrong:
        replies = {path: keyed.client.request(method, path, headers=headers) for method, path in calls}
        assert {path for path in replies if replies[path].status_code != 401} == {"/healthz", "/readyz", "/v1/info"}
        assert replies["/v1/rerank"].headers["www-authenticate"] == "Bearer"
    assert keyed.client.get("/v1/info").json()["needs_key"]
    assert keyed.client.get("/docs").status_code == 200


def test_a_read_only_key_computes_but_changes_nothing(keyed):
    stored = keyed.client.post("/v1/datasets", json={"features": [[1], [2]]}, headers=bearer(WRITER)).json()["id"]
    assert keyed.client.post("/v1/rerank", json={"dataset": stored}, headers=bearer(READER)).status_code == 200
    for method, path in [
        ("POST", "/v1/datasets"),
        ("POST", "/v1/datasets/upload?format=csv"),
        ("DELETE", f"/v1/datasets/{stored}"),
        ("PUT", "/v1/names/catalog"),
        ("POST", "/v1/names/catalog/changes"),
        ("DELETE", "/v1/names/catalog"),
    ]:
        assert keyed.client.request(method, path, headers=bearer(READER)).status_code == 403


def test_the_log_is_json_with_request_ids_and_no_keys(keyed):
    keyed.client.get(f'/v1/x%0A"y?key={WRITER}', headers={"x-request-id": "trace-7", **bearer(WRITER)})
    wait_until(lambda: "trace-7" in keyed.log)
    (line,) = [line for line in map(json.loads, keyed.log.splitlines()) if line.get("request_id") == "trace-7"]
    assert (line["path"], line["status"], line["code"]) == ('/v1/x\n"y', 404, "not_found")
    assert "secret" not in keyed.log
    assert "<" not in keyed.client.get("/healthz", headers={"x-request-id": "<b>"}).headers["x-request-id"]


def test_beyond_loopback_a_key_is_made_kept_and_shown_once(tmp_path, capsys):
    settings = Settings(host="0.0.0.0", data_dir=tmp_path)
    first, second = Access(settings), Access(settings)
    key = (tmp_path / "api-key").read_text().strip()
    assert capsys.readouterr().out.count(key) == 1
    assert stat.S_IMODE((tmp_path / "api-key").stat().st_mode) == 0o600
    for access in (first, second):
        access.check(exchange(host="other.test", **bearer(key)), writes=True)
        with pytest.raises(UnauthorizedError):
            access.check(exchange(host="localhost"), writes=False)


def test_budgets_follow_the_tightest_control_group(tmp_path):
    (tmp_path / "pod" / "app").mkdir(parents=True)
    files = {"member": "0::/pod/app", "pod/memory.max": "5000000", "pod/app/memory.max": "max"}
    for name, text in (files | {"pod/app/cpu.max": "50000 100000", "cpu.max": "max 100000"}).items():
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.memory_bytes(tmp_path, tmp_path / "member") == 5_000_000
    assert limits.cores(tmp_path, tmp_path / "member") == 1
