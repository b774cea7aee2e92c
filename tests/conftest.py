"""Fixtures that start real parts and end them. tests/support/__init__.py shows how to use them."""

import contextlib
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Authority, Backend, Gateway, RedisServer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def key():
    return str(uuid.uuid4())


@pytest.fixture(scope="module")
def backend():
    with Backend() as running:
        yield running


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certs"))


def _starter(kind, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*arguments, start=True, **options):
            process = kind(tmp_path_factory.mktemp(kind.__name__.lower()), *arguments, **options)
            stack.callback(process.kill)
            return process.start() if start else process

        yield start


@pytest.fixture
def start_gateway(tmp_path_factory):
    """`start_gateway(config, *arguments, env=None, start=True)`; killed after the test."""
    yield from _starter(Gateway, tmp_path_factory)


@pytest.fixture(scope="module")
def start_shared_gateway(tmp_path_factory):
    """Like `start_gateway`; killed after the module."""
    yield from _starter(Gateway, tmp_path_factory)


@pytest.fixture
def start_redis(tmp_path_factory):
    """`start_redis(*arguments, port=None, start=True)`: a server that the test may disturb."""
    yield from _starter(RedisServer, tmp_path_factory)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """Shared by many tests: keep to your own namespace, and never stop or flush it."""
    for start in _starter(RedisServer, tmp_path_factory):
        yield start()


class Store:
    def __init__(self, kind, new_url):
        self.kind = kind
        self._new_url = new_url

    def config(self):
        """Top-level settings for a new, empty key space. Give one result to two gateways and they share it."""
        return {"store": self._new_url(), "namespace": f"test-{uuid.uuid4().hex[:12]}"}


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def store(request, tmp_path_factory):
    if request.param == "redis":
        server = request.getfixturevalue("redis_server")
        return Store("redis", lambda: server.url)
    # Three slashes make a path relative to the config file, so an absolute one has four.
    return Store("sqlite", lambda: f"sqlite:///{tmp_path_factory.mktemp('store') / 'idemgw.db'}")
