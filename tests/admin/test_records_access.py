"""Who gets to the records API and the console, what describes the API, and a store that is down."""

import json
import signal
from pathlib import Path

import jsonschema
import pytest
from aiohttp import web

from gateway.admin import openapi
from gateway.admin.api import Api
from tests.support import eventually
from tests.support.operating import TOKEN, RecordsApi, lose

DESCRIBED = [(method.upper(), path) for path, item in openapi.description()["paths"].items() for method in item]


def bearer(token):
    return {"Authorization": b"Bearer " + token.encode()}


@pytest.fixture(scope="module")
def gateway(start_shared_gateway, backend):
    return start_shared_gateway({"upstream": backend.url, "admin": {"token": TOKEN}})


@pytest.mark.parametrize(("method", "path"), DESCRIBED)
def test_every_endpoint_needs_the_token(gateway, method, path):
    target = path.replace("{id}", "0" * 32)
    wrong = [{}, bearer(""), bearer(TOKEN[:-1]), bearer(TOKEN + "x"), {"Authorization": b"Bearer \xff"}]
    for headers in [*wrong, {"Authorization": f"Basic {TOKEN}"}, {"Cookie": f"token={TOKEN}"}]:
        reply = gateway.admin.request(method, target, headers=headers)
        assert (reply.status, reply.code, reply.headers["WWW-Authenticate"]) == (401, "unauthorized", "Bearer")
    assert gateway.admin.request(method, f"{target}?token={TOKEN}").status == 401
    assert RecordsApi(gateway).call(method, path, "0" * 32).code in (None, "invalid", "not_found")
    assert TOKEN not in gateway.stdout + gateway.stderr


def test_the_description_names_exactly_the_routes_that_are_served(gateway):
    app = web.Application()
    Api(None).mount(app)
    served = {(route.method, route.resource.canonical) for route in app.router.routes()}
    assert {route for route in served if route[1] != "/api/openapi.json"} == set(DESCRIBED)
    description = gateway.admin.get("/api/openapi.json").json
    for schema in description["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    copy = json.loads((Path(__file__).parents[2] / "docs/openapi.json").read_text())
    assert copy == description, "run: python -m gateway.admin.openapi > docs/openapi.json"


def test_other_paths_and_methods_get_an_error_in_the_same_form(gateway):
    assert gateway.admin.get("/api/nothing", headers=bearer(TOKEN)).code == "not_found"
    reply = gateway.admin.request("DELETE", f"/api/records/{'0' * 32}", headers=bearer(TOKEN))
    assert (reply.code, reply.headers["Allow"]) == ("method_not_allowed", "GET")
    assert gateway.admin.get("/console/..%2fapi.py").status == 404


def test_the_api_is_off_without_a_token_and_follows_reloads(start_gateway, backend):
    gateway = start_gateway({"upstream": backend.url})

    def reload(**admin):
        gateway.write_config({"upstream": backend.url, "admin": admin})
        gateway.signal(signal.SIGHUP)

    def status(token):
        return gateway.admin.get("/api/records", headers=bearer(token)).status

    for path in ("/api/records", "/api/overview", "/api/openapi.json", "/console", "/console/app.js"):
        reply = gateway.admin.get(path, headers=bearer(""))
        assert (reply.status, "admin.token" in reply.text) == (404, True)
    reload(token=TOKEN)
    eventually(lambda: status(TOKEN) == 200)
    reload(token=TOKEN + "-é")
    eventually(lambda: status(TOKEN + "-é") == 200)
    assert status(TOKEN) == 401
    reload()
    eventually(lambda: status(TOKEN + "-é") == 404)


def test_a_store_that_is_down_is_never_an_empty_list(start_gateway, start_redis, backend, key):
    redis = start_redis()
    gateway = start_gateway({"upstream": backend.url, "store": redis.url, "admin": {"token": TOKEN}})
    api, id = RecordsApi(gateway), lose(gateway, backend, key)
    seen = {"id": id, "attempt": api.show(id).json["attempt"], "state": "unknown"}
    redis.kill()
    search = api.call("POST", "/api/records/search", json={"key": key})
    for reply in (api.page(), api.page(state="failed"), search, api.show(id), api.act("release", id, force=True)):
        assert (reply.status, reply.code) == (503, "store_unavailable")
    bulk = api.call("POST", "/api/records/release", json={"records": [seen] * 150, "reason": "r"}).json
    assert [skipped["code"] for skipped in bulk["skipped"]] == ["store_unavailable"] * 150
    eventually(lambda: not api.call("GET", "/api/overview").json["store"]["reachable"])
    assert api.call("GET", "/api/overview").json["counts"] is None
    listed = gateway.cli("keys", "list")
    assert (listed.returncode, listed.stdout, "Traceback" in listed.stderr) == (1, "", False)
    assert str(redis.port) in listed.stderr


def test_the_overview_adds_up_the_workers(start_gateway, backend, key):
    gateway = start_gateway({"upstream": backend.url, "workers": 2, "admin": {"token": TOKEN}})
    for _ in range(10):
        gateway.post("/pay", key)
    api = RecordsApi(gateway)
    eventually(lambda: api.call("GET", "/api/overview").json["decisions"]["replayed"] == 9)


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET /metrics HTTP/9\r\n\r\n",
        b"GET /metrics HTTP/1.1\r\nHost: a\r\nno colon\r\n\r\n",
        b"GET /metrics HTTP/1.1\r\nHost: a\r\nCookie: " + b"a" * 20_000 + b"\r\n\r\n",
        b"POST /api/records/search HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
    ids=["version", "header", "long-header", "chunk"],
)
def test_a_malformed_request_is_not_logged_as_a_bug(start_gateway, backend, request_bytes):
    gateway = start_gateway({"upstream": backend.url, "admin": {"token": TOKEN}})
    assert gateway.admin.send_raw(request_bytes).status == 400
    gateway.stop()
    assert gateway.logs("internal_error") == []


def test_a_client_that_leaves_in_mid_body_is_not_logged_as_a_bug(start_gateway, backend):
    gateway = start_gateway({"upstream": backend.url, "admin": {"token": TOKEN}})
    head = f"POST /api/records/search HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n"
    with gateway.admin.connect() as connection:
        connection.send(f"{head}Content-Type: application/json\r\nExpect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in connection.read_until()
    assert gateway.admin.get("/healthz").status == 200
    gateway.stop()
    assert gateway.logs("internal_error") == []
