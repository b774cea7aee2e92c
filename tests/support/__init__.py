"""Real parts for black-box tests: gateway processes, Redis, a scriptable backend and a plain client.

The fixtures are in tests/conftest.py. A gateway takes about a second to start, so share one per module and
give each test its own `key`:

    @pytest.fixture(scope="module")
    def gateway(start_shared_gateway, backend, store):     # `store` runs the module on SQLite and on Redis
        return start_shared_gateway({"upstream": backend.url, "routes": ["POST /pay"], **store.config()})

    def test_a_lost_answer_is_not_run_again(gateway, backend, key):
        backend.on(key, hang_up)                           # the next request that contains `key`
        assert gateway.post("/pay", key, json={"amount": 1}).code == "outcome_unknown"
        assert gateway.post("/pay", key, json={"amount": 1}).code == "outcome_unknown"
        assert backend.effects(key) == 1

A test that stops or reconfigures its gateway takes `start_gateway`; one that disturbs Redis takes `start_redis`.
"""

from .backend import Backend, Call, Gate, answer, created, cut_body, hang_up, raw, reset, stall
from .certs import Authority
from .client import Client, Reply, Wire
from .gateway import Gateway, idemgw
from .ports import free_port
from .process import Process
from .redis_server import RedisServer
from .timing import eventually, in_background

__all__ = [
    "Authority",
    "Backend",
    "Call",
    "Client",
    "Gate",
    "Gateway",
    "Process",
    "RedisServer",
    "Reply",
    "Wire",
    "answer",
    "created",
    "cut_body",
    "eventually",
    "free_port",
    "hang_up",
    "idemgw",
    "in_background",
    "raw",
    "reset",
    "stall",
]
