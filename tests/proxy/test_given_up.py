"""Once the gateway has given up on a request, the rest of it must not reach the backend."""

import contextlib
import socket
import time

from tests.support import eventually

BODY = bytes(300_000)  # more than the backend's buffer takes, and less than the gateway's kernel takes


def test_a_request_that_is_stuck_in_the_network_is_not_delivered_after_late(start_gateway, key):
    with socket.create_server(("127.0.0.1", 0)) as backend:
        backend.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        route = {"match": "POST /pay", "timeout": "300ms", "late": "300ms", "health": "none"}
        gateway = start_gateway({"upstream": f"http://127.0.0.1:{backend.getsockname()[1]}", "routes": [route]})
        assert gateway.post("/pay", key, body=BODY).code == "outcome_unknown"
        time.sleep(0.3)  # `late`
        eventually(lambda: gateway.metric("idemgw_late_calls") == 0)

        received = b""
        with backend.accept()[0] as connection, contextlib.suppress(ConnectionResetError):
            while piece := connection.recv(65536):
                received += piece
    assert 0 < len(received) < len(BODY)
