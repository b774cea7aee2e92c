"""What a server allows. This seldom changes, so it is asked for each new connection and then once a minute."""

import contextlib
import time
from typing import Any, NamedTuple

from redis import ResponseError, exceptions
from redis.asyncio import Redis

from gateway.store.redis.layout import PERMISSIONS, Layout

_CONFIG_NAMES = {"maxmemory_policy": "maxmemory-policy", "maxmemory": "maxmemory", "aof_enabled": "appendonly"}


class Abilities(NamedTuple):
    config: dict[str, Any]
    """The settings that INFO left out and CONFIG GET gave, under the names that INFO uses."""
    denied: list[str]
    """The commands that the scripts need and may not run."""
    enforces_slots: bool
    can_wait: bool
    clock_offset: float | None
    """Where scripts may not call TIME: the server's clock minus our monotonic one, in seconds."""


async def probe(client: Redis, layout: Layout, info: dict[str, Any], *, needs_wait: bool) -> Abilities:
    config = {}
    for fact, name in _CONFIG_NAMES.items():
        if fact not in info:
            with contextlib.suppress(ResponseError, KeyError):
                config[fact] = (await client.config_get(name))[name]
    denied, enforces_slots, clock_offset = [], False, None
    try:
        try:
            denied = await _denied(client, layout.indexes)
        except ResponseError as error:
            if not (enforces_slots := "slot" in str(error).lower()):
                raise
            denied = await _denied(client, layout.indexes[:1])
    except ResponseError as error:  # other errors, such as a redirect, are left to the batches
        denied = ["EVAL"] if isinstance(error, exceptions.NoPermissionError) or "unknown command" in str(error) else []
    if "TIME" in denied:
        with contextlib.suppress(ResponseError):
            clock_offset = await _clock_offset(client)
            denied.remove("TIME")
    can_wait = not needs_wait or await wait(client, 0, 1) is not None
    return Abilities(config, denied, enforces_slots, can_wait, clock_offset)


async def wait(client: Redis, count: int, milliseconds: int) -> int | None:
    try:
        return int(await client.wait(count, milliseconds))
    except ResponseError:
        return None


async def _denied(client: Redis, keys: list[bytes]) -> list[str]:
    """Permissions are checked beforehand, because a user might be allowed to write claims but not their outcomes."""
    return [name.decode() for name in await client.eval(PERMISSIONS.source.decode(), len(keys), *keys)]


async def _clock_offset(client: Redis) -> float:
    asked_at = time.monotonic()
    seconds, microseconds = await client.time()
    return float(seconds + microseconds / 1e6 - (asked_at + time.monotonic()) / 2)
