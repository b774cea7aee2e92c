"""A failing backend does not use up keys, and one caller's bad requests shut nobody else out."""

import collections
import itertools
import os
import signal
import sys
import threading
import time

import pytest

from tests.support import Backend, Gate, answer, eventually, hang_up, in_background, proxies, stall
from tests.support.program import serving
from tests.support.steps import reload

FAILING = "idemgw_backend_failing"


@pytest.fixture
def app():
    with Backend() as running:
        yield running


def test_an_outage_behind_nginx_holds_only_what_was_in_flight(start_gateway, app, tmp_path):
    clients, stop, codes = 8, threading.Event(), collections.Counter()

    def keep_sending(client):
        for number in itertools.takewhile(lambda _: not stop.wait(0.005), itertools.count()):
            codes[gateway.post("/pay", f"{client}-{number}").code] += 1

    with proxies.nginx(tmp_path, f"location / {{ proxy_pass {app.url}; }}") as url:
        gateway = start_gateway({"upstream": url})
        first = gateway.post("/pay", "early")
        senders = [in_background(keep_sending, client) for client in range(clients)]
        try:
            app.stop()
            eventually(lambda: codes["upstream_unavailable"] > 500)
            assert gateway.metric(FAILING) == 1
            assert gateway.post("/pay", "early").body == first.body
            refused = gateway.post("/pay", "refused")
            app.start()
            eventually(lambda: gateway.metric(FAILING) == 0)
        finally:
            stop.set()
        [sender.result() for sender in senders]
        assert (refused.status, refused.code) == (503, "upstream_unavailable")
        assert gateway.post("/pay", "refused").status == 201
    assert 1 <= codes["outcome_unknown"] <= clients + 10
    assert [line["event"] for line in gateway.logs() if "backend" in line["event"]] == [
        "backend_failing",
        "backend_recovered",
    ]


def test_a_reload_does_not_forget_that_the_backend_is_failing(start_gateway, app):
    gateway, app.health, app.default = start_gateway({"upstream": app.url}), answer(502), hang_up
    assert gateway.post("/pay", "lost").code == "outcome_unknown"
    gateway.wait_for_log("backend_failing")
    reload(gateway, {"upstream": app.url, "defaults": {"ttl": "1h"}})
    eventually(lambda: sum(line["event"] == "backend_failing" for line in gateway.logs()) == 2)
    codes = [gateway.post("/pay", f"after-{number}").code for number in range(2)]
    assert "upstream_unavailable" in codes, "the other one may be a trial"
    app.health = answer()
    eventually(lambda: gateway.metric(FAILING) == 0)


def test_a_backend_that_a_reload_has_replaced_is_not_probed(start_gateway, app, backend):
    gateway, app.health = start_gateway({"upstream": app.url}), answer(502)
    app.on("running", gate := Gate(then=hang_up))
    running = in_background(gateway.post, "/pay", "running")
    gate.wait_for_call()
    reload(gateway, {"upstream": backend.url})
    gate.open()
    assert running.result().code == "outcome_unknown"
    assert gateway.post("/pay", "next").status == 201
    assert (gateway.metric(FAILING), app.probes) == (0, [])


def test_a_backend_is_not_failing_because_one_of_its_workers_died(start_gateway, app):
    gateway, dying = start_gateway({"upstream": app.url}), Gate(hang_up)
    app.on("lost", dying)
    lost = in_background(gateway.post, "/pay", "lost")
    dying.wait_for_call()
    assert gateway.post("/pay", "before").status == 201
    idle = app.only_call("before").connection  # it dies too, a moment later
    app.health = lambda call: hang_up(call) if call.connection == idle else call.answer()
    dying.open()
    assert lost.result().code == "outcome_unknown"
    assert gateway.post("/pay", "after").status == 201


def test_one_caller_that_keeps_crashing_the_backend_shuts_nobody_out(start_gateway, app):
    gateway = start_gateway({"upstream": app.url, "health": "GET /healthz"})
    app.on("poison", *[hang_up] * 30)
    for number in range(30):
        assert gateway.post("/pay", f"poison-{number}", headers={"Authorization": "Bearer mallory"}).status == 502
    assert gateway.post("/pay", "good", headers={"Authorization": "Bearer alice"}).status == 201
    assert {(probe.method, probe.target) for probe in app.probes} == {("GET", "/healthz")}


@pytest.mark.parametrize("fault", [answer(503), stall], ids=["fails", "hangs"])
def test_a_probe_that_fails_while_requests_succeed_is_ignored(start_gateway, app, fault):
    gateway, app.health = start_gateway({"upstream": app.url}), fault
    app.on("poison", hang_up, hang_up)
    gateway.post("/pay", "poison-1")
    assert gateway.post("/pay", "good-1").code == "upstream_unavailable"
    eventually(lambda: gateway.post("/pay", "good-1").status == 201)
    gateway.wait_for_log("probe_ignored")
    gateway.post("/pay", "poison-2")
    assert gateway.post("/pay", "good-2").status == 201


def test_a_route_that_loses_everybodys_answers_lets_few_through(start_gateway, app):
    gateway = start_gateway({"upstream": app.url, "routes": ["POST /pay", "POST /other"]})
    app.on("/pay", *[hang_up] * 6)

    def pay(number):
        return gateway.post("/pay", f"k{number}", headers={"Authorization": f"Bearer {number}"}).code

    assert [pay(number) for number in range(6)] == ["outcome_unknown"] * 5 + ["upstream_unavailable"]
    assert gateway.post("/other", "other").status == 201
    eventually(lambda: pay(6) == "outcome_unknown")
    assert pay(7) == "upstream_unavailable"
    eventually(lambda: pay(7) is None)
    assert [pay(number) for number in range(8, 12)] == [None] * 4
    assert app.effects("/pay") == 11


def test_health_none_sends_no_probe(start_gateway, app):
    gateway = start_gateway({"upstream": app.url, "health": "none"})
    app.on("lost", hang_up)
    assert [gateway.post("/pay", key).status for key in ("lost", "next")] == [502, 201]
    assert app.probes == []


@pytest.fixture(scope="module")
def asking_first(start_shared_gateway, backend):
    return start_shared_gateway({"upstream": backend.url, "defaults": {"expect_continue": True, "timeout": "1s"}})


def invite(then):
    def script(call):
        time.sleep(0.05)
        call.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        call.read_body()
        then(call)

    return script


@pytest.mark.parametrize("fault", [hang_up, stall])
def test_a_body_that_was_never_asked_for_frees_the_key(asking_first, backend, key, fault):
    backend.on(key, fault, invite(answer(201)), before_body=True)
    assert asking_first.post("/pay", key, body="refund").code == "upstream_unavailable"
    assert asking_first.post("/pay", key, body="refund").status == 201
    assert [call.body for call in backend.calls(key)] == [b"", b"refund"]


@pytest.mark.parametrize("body", ["refund", ""])
def test_once_the_backend_has_the_whole_request_a_reset_proves_nothing(asking_first, backend, key, body):
    backend.on(key, invite(hang_up) if body else hang_up, before_body=True)
    assert [asking_first.post("/pay", key, body=body).code for _ in range(2)] == ["outcome_unknown"] * 2


def test_a_broken_answer_without_an_invitation_does_not_free_the_key(asking_first, backend, key):
    broken = b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n"
    backend.on(key, lambda call: (call.send(broken), hang_up(call)), before_body=True)
    assert [asking_first.post("/pay", key, body="refund").code for _ in range(2)] == ["outcome_unknown"] * 2
    assert backend.effects(key) == 1


def test_an_answer_without_an_invitation_is_the_answer(asking_first, backend, key):
    backend.on(key, answer(200, "done"), before_body=True)
    assert [asking_first.post("/pay", key, body="refund").text for _ in range(2)] == ["done"] * 2
    eventually(lambda: not backend.is_connected(backend.only_call(key)))


def test_a_request_id_is_made_if_there_is_none(asking_first, backend, key):
    asking_first.post("/pay", f"made-{key}")
    asking_first.post("/pay", f"given-{key}", headers={"X-Request-Id": "mine"})
    made, given = (call.header("X-Request-Id") for call in backend.calls(key))
    assert (len(made), given) == (16, "mine")
    assert asking_first.wait_for_log(key=f"made-{key}")["request_id"] == made


SHOP = """
import time
def app(request, start):
    if key := request["wsgi.input"].read():
        with open("ran", "ab") as ran:
            ran.write(key + b" ")
        time.sleep(0.5)
    start("201 Created", [("Content-Length", "0")])
    return []
"""


@pytest.mark.parametrize("asks_first", [False, True])
def test_requests_in_the_queue_of_a_gunicorn_that_stops(start_gateway, tmp_path, asks_first):
    """A reset cannot show that they never ran. A body that was never sent can."""
    (tmp_path / "shop.py").write_text(SHOP)
    (ran := tmp_path / "ran").touch()
    command = [sys.executable, "-m", "gunicorn", "shop:app", "--pid", "pid", "--bind"]
    with serving(tmp_path, lambda port: [*command, f"127.0.0.1:{port}"]) as app:
        gateway = start_gateway({"upstream": app.url, "defaults": {"expect_continue": asks_first}})
        replies = {key: in_background(gateway.post, "/pay", key, body=key) for key in "abcdefgh"}
        eventually(lambda: len(ran.read_text().split()) >= 2)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
        codes = {key: reply.result().code for key, reply in replies.items()}
    assert {codes.pop(key) for key in ran.read_text().split()} == {None}
    assert set(codes.values()) == {"upstream_unavailable" if asks_first else "outcome_unknown"}
