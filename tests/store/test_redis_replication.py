"""What WAIT proves, and what becomes of the writes that no replica has confirmed."""

import asyncio
from os import urandom

import pytest

from gateway.store import StoreError
from gateway.store.contract import ABSENT
from tests.support import eventually
from tests.support.providers import Provider, imitate
from tests.support.stores import HOUR, opened, put, swap, until
from tests.support.topologies import Standalone

NEWER_REDIS = Provider(replicas=1, wait_covers_reads=False)


def hold_back_replication(primary):
    primary.wait_for_replicas(1)
    primary.relay.only = "replicas"
    primary.relay.stall()


async def test_an_unconfirmed_claim_that_was_only_read_may_be_lost_without_an_alarm(tmp_path):
    async def is_reachable():
        return (await store.check()).reachable

    with imitate(NEWER_REDIS, tmp_path, relayed=True) as service:
        (old, new), section = service.redis.nodes, service.store(timeout="1s")
        async with opened(tmp_path, section) as store, opened(tmp_path, section) as other:
            await put(store, urandom(16))  # half a second after an outcome, the next call is followed by WAIT
            hold_back_replication(old)
            with pytest.raises(StoreError, match="replicas"):
                await put(other, urandom(16), indexed=True, claim=True)
            waits = service.calls["WAIT"]
            await store.now()  # it reads the count of claims, which includes the other gateway's
            await store.now()
            assert service.calls["WAIT"] > waits

            new.admin.replicaof("no", "one")
            old.relay.target = new.own_port
            old.kill()
            await until(is_reachable)
            assert "data loss" not in [finding.topic for finding in (await store.check()).findings]


async def test_a_claim_that_is_sent_again_waits_for_the_replica_again(tmp_path):
    """The new connection has written nothing, so a newer server's WAIT would return at once if the claim did not."""
    with imitate(NEWER_REDIS, tmp_path, relayed=True) as service:
        primary, id = service.redis.nodes[0], urandom(16)
        async with opened(tmp_path, service.store(timeout="1s")) as store:
            hold_back_replication(primary)
            lost = primary.relay.lose_reply(id.hex())
            with pytest.raises(StoreError, match="replicas acknowledged") as refusal:
                await swap(store, id, ABSENT, urandom(8), b"claim", True, HOUR, True)
            assert lost.is_set() and refusal.value.maybe_written


async def test_an_outcome_that_follows_a_renewal_outlasts_a_failover_behind_one_address(tmp_path):
    """The old primary becomes a replica before the address moves, so it is the first to get both writes again."""

    async def has_the_outcome():
        await store.check()
        [seen] = await asyncio.gather(store.read(id), return_exceptions=True)
        return not isinstance(seen, StoreError) and seen.data == b"outcome"

    with Standalone(tmp_path, replicas=1, relayed=True) as redis:
        (old, new), id = redis.nodes, urandom(16)
        async with opened(tmp_path, redis.store()) as store:
            await put(store, id, b"claim", indexed=True, claim=True)
            hold_back_replication(old)
            await put(store, id, b"renewal", indexed=True)
            await put(store, id, b"outcome")

            new.admin.replicaof("no", "one")
            old.admin.replicaof("127.0.0.1", new.port)
            eventually(lambda: old.info("master_link_status") == "up")
            await store.check()
            assert [(await store.read(id)).data for _ in range(2)] == [b"claim"] * 2

            old.relay.target = new.own_port
            await until(has_the_outcome)
