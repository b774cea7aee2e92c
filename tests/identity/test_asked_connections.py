"""Connections to the service that `caller.ask` names are kept, and carry nothing from one caller to the next."""

import threading

import pytest

from tests.support import Backend, hang_up

STRAY = b'HTTP/1.1 200 OK\r\nContent-Length: 14\r\n\r\n{"id":"alice"}'


@pytest.fixture(scope="module")
def directory():
    def script(call):
        call.answer(200, json={"id": call.header("Authorization").split()[1]}, headers={"Set-Cookie": "sid=first"})

    with Backend(script) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(start_shared_gateway, backend, directory):
    caller = {"ask": f"http://localhost:{directory.port}/me"}  # aiohttp keeps no cookies for an address
    return start_shared_gateway({"upstream": backend.url, "routes": ["POST /pay"], "caller": caller})


@pytest.fixture
def ask(gateway, directory, key):
    """Sends the request with this credential. Returns the reply, and the question that the service got."""

    def send(credential):
        return gateway.post("/pay", key, headers={"Authorization": credential}), directory.journal[-1]

    return send


def test_callers_share_a_connection_but_no_cookie(ask):
    (_, first), (reply, second) = ask("Bearer alice"), ask("Bearer bob")
    assert (second.connection, second.header("Cookie"), reply.replayed) == (first.connection, None, False)


@pytest.mark.parametrize("scheme", ["NTLM", "Negotiate"])
def test_a_connection_that_signed_somebody_in_is_not_shared(ask, scheme):
    (_, first), (_, second) = ask(f"{scheme} alice"), ask("Bearer bob")
    assert first.connection != second.connection


def test_a_stray_answer_does_not_name_the_next_caller(ask, gateway, backend, key):
    _, first = ask("Bearer alice")
    first.send(STRAY)
    gateway.get("/")  # by its end, the gateway has read the stray answer
    reply, _ = ask("Bearer bob")
    assert (reply.status, reply.replayed, len(backend.calls(key))) == (201, False, 2)


def test_a_connection_that_closes_as_it_is_reused_costs_no_request(ask, directory, key):
    ask("Bearer alice")
    closed = threading.Event()

    def close_once(call):
        if closed.is_set():
            return call.answer(200, json={"id": "bob"})
        closed.set()
        return hang_up(call)

    directory.on(f"Bearer {key}", close_once)
    assert (ask(f"Bearer {key}")[0].status, closed.is_set()) == (201, True)
