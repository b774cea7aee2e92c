"""Managed services, imitated in front of a real Redis."""

import asyncio
import time
from os import urandom

import pytest

from gateway.store import StoreError
from gateway.store.contract import ABSENT
from gateway.store.redis import primary, upkeep
from tests.support.providers import PROVIDERS, Provider, imitate
from tests.support.stores import HOUR, opened, put, swap
from tests.support.topologies import Cluster, Standalone

SERVERLESS = PROVIDERS["elasticache-serverless"]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_key_runs_once_although_every_key_with_an_expiry_is_evicted(
    start_gateway, backend, tmp_path, key, provider
):
    with imitate(provider, tmp_path) as service:
        admin, keys = service.redis.primary.admin, [f"{number}-{key}" for number in range(20)]
        gateway = start_gateway({"upstream": backend.url, "store": service.store()})
        first = [gateway.post("/pay", one) for one in keys]
        assert {reply.status for reply in first} == {201}
        admin.config_set("maxmemory", 1)
        admin.ping()
        admin.config_set("maxmemory", "100mb")
        assert [gateway.post("/pay", one).body for one in keys] == [reply.body for reply in first]
        assert backend.effects(key) == 20
        assert not gateway.logs("store_lost_records")


@pytest.mark.parametrize(
    ("provider", "words"),
    [
        (SERVERLESS._replace(needs={}), "refuses WAIT.*store.replica_acks: 0"),
        (SERVERLESS._replace(refuses=("TIME",)), "does not let this user run TIME"),
        (Provider(refuses=("EVAL", "CLUSTER")), "EVAL"),
        (Provider(hides="maxmemory_policy", adds="cache_mode:cache"), "can evict records.*cache_mode off"),
    ],
)
async def test_the_start_says_what_to_change(tmp_path, provider, words):
    with imitate(provider, tmp_path) as service, pytest.raises(StoreError, match=words):
        async with opened(tmp_path, service.store()):
            pass


async def test_a_service_without_wait_is_reported_for_as_long_as_it_is_used(tmp_path):
    with imitate(SERVERLESS, tmp_path) as service:
        async with opened(tmp_path, service.store()) as store:
            health = await store.check()
            assert health.accepts_claims
            assert any(found.level == "warning" and "refuses WAIT" in found.text for found in health.findings)


async def test_where_scripts_cannot_tell_the_time_it_is_still_the_servers(tmp_path, monkeypatch):
    with imitate(SERVERLESS, tmp_path) as service:
        real = time.time()
        monkeypatch.setattr(time, "time", lambda: 0)
        async with opened(tmp_path, service.store()) as store:
            for now in await store.now(), (await store.census()).now:
                assert real - 1 < now / 1000 < real + 30


async def test_a_database_that_is_given_more_shards_is_followed(tmp_path):
    with imitate(Provider(), tmp_path) as service:
        async with opened(tmp_path, service.store()) as store:
            ids = [bytes([bucket]) + urandom(15) for bucket in range(1, 30)]
            await asyncio.gather(*(put(store, id, id) for id in ids))
            service.provider = Provider(enforces_slots=True)
            await asyncio.gather(store.read(ids[0]), return_exceptions=True)
            assert [seen.data for seen in await asyncio.gather(*map(store.read, ids))] == ids


async def test_a_stray_error_from_a_proxy_gives_nobody_the_reply_of_another(tmp_path):
    with imitate(Provider(enforces_slots=True), tmp_path) as service:
        async with opened(tmp_path, service.store()) as store:
            free, used = b"\1" + urandom(15), b"\2" + urandom(15)
            await put(store, used, b"answer")
            service.stray_reply = b"-ERR the proxy is being updated\r\n"
            claims = [swap(store, id, ABSENT, urandom(8), b"claim", True, HOUR, True) for id in (free, used)]
            first, retry = await asyncio.gather(*claims, return_exceptions=True)
            assert (retry.swapped, retry.data) == (False, b"answer")
            assert first.swapped


async def test_an_error_in_one_slot_does_not_fail_the_others(tmp_path):
    with imitate(Provider(enforces_slots=True), tmp_path) as service:
        async with opened(tmp_path, service.store()) as store:
            broken, sound = b"\1" + urandom(15), b"\2" + urandom(15)
            await put(store, sound, b"answer")
            service.redis.primary.admin.set("idemgw:default:{01}:marker", "not a hash")
            for _ in range(2):
                error, seen = await asyncio.gather(store.read(broken), store.read(sound), return_exceptions=True)
                assert "WRONGTYPE" in str(error) and seen.data == b"answer"


async def idle_for_a_minute(store, monkeypatch):
    """Sixty checks, with a second added to the clock of the store's upkeep before each."""

    class Clock:
        ahead = 0

        def monotonic(self):
            return time.monotonic() + self.ahead

    clock = Clock()
    for module in primary, upkeep:
        monkeypatch.setattr(module, "time", clock)

    async def minute():
        for _ in range(60):
            clock.ahead += 1
            assert (await store.check()).reachable

    await minute()  # what follows the start is not idle
    return minute


async def test_an_idle_gateway_makes_few_calls_to_a_service_that_bills_for_each(tmp_path, monkeypatch):
    with imitate(SERVERLESS, tmp_path) as service:
        async with opened(tmp_path, service.store()) as store:
            minute = await idle_for_a_minute(store, monkeypatch)
            service.calls.clear()
            await minute()
            for_failover = [service.calls.pop(name) for name in ("INFO", "CLUSTER")]
            assert for_failover == [60, 60]
            assert 0 < service.calls.total() <= 15, service.calls


async def test_an_idle_gateway_makes_few_calls_to_a_cluster_and_a_census_is_one(tmp_path, monkeypatch):
    def scripts(node):
        calls = node.admin.info("commandstats")
        node.admin.config_resetstat()
        return sum(calls.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in ("eval", "evalsha"))

    with Cluster(tmp_path, shards=2) as redis:
        async with opened(tmp_path, redis.store()) as store:
            await asyncio.gather(*(put(store, urandom(16), indexed=True) for _ in range(50)))
            minute = await idle_for_a_minute(store, monkeypatch)
            redis.everywhere("CONFIG", "RESETSTAT")
            await minute()
            assert all(0 < scripts(node) <= 6 for node in redis.nodes)
            assert (await store.census()).open == 50
            assert [scripts(node) for node in redis.nodes] == [1, 1]


async def test_an_idle_gateway_still_notices_a_loss(tmp_path, monkeypatch):
    with Standalone(tmp_path) as redis:
        async with opened(tmp_path, redis.store()) as store:
            minute = await idle_for_a_minute(store, monkeypatch)
            redis.primary.admin.flushall()
            await minute()
            assert "data loss" in [finding.topic for finding in (await store.check()).findings]
