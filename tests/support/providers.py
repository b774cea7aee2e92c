"""Imitations of managed Redis services: a proxy on loopback that puts a service's limits in front of a real Redis.

with imitate("elasticache-serverless", directory) as service:
    gateway = start_gateway({"upstream": backend.url, "store": service.store()})
"""

import contextlib
import hashlib
import re
import socket
import threading
from collections import Counter
from typing import NamedTuple

import hiredis
from redis.crc import key_slot

from .topologies import Standalone

VOLATILE = ("--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru")


class Provider(NamedTuple):
    arguments: tuple = ()
    """For the real Redis."""
    replicas: int = 0
    refuses: tuple = ("CONFIG", "CLUSTER")
    hides: str = "$^"
    """A pattern for the lines of INFO that are left out."""
    adds: str = ""
    """Lines of INFO."""
    enforces_slots: bool = False
    """A script may touch only one slot, and must name a key."""
    time_in_scripts: bool = True
    wait_covers_reads: bool = True
    """False for Valkey and Redis 7.2 or later. Their WAIT returns once the replicas have the client's own writes."""
    needs: dict = {}  # noqa: RUF012
    """The `store` settings without which the gateway does not start."""


PROVIDERS = {
    # AWS, "Supported and restricted commands"; Google, "Supported Redis configurations"; Azure, "Memory management".
    "elasticache-memorystore-azure": Provider(VOLATILE, replicas=1),
    # AWS, "Configuration and limits": one virtual node has every slot.
    # That scripts may not call TIME is reported in otovo/redis-rate-limiters, pull request 11.
    "elasticache-serverless": Provider(
        VOLATILE,
        refuses=("CONFIG", "WAIT", "KEYS"),
        hides="maxmemory:|used_memory|evicted_keys|aof_|run_id|connected_slaves|db0",
        adds="connected_slaves:1\r\nslave0:ip=127.0.0.1,port=6380,state=online,offset=0,lag=0",
        enforces_slots=True,
        time_in_scripts=False,
        needs={"replica_acks": 0},
    ),
    # Redis, "Compatibility with Redis Open Source commands": CLUSTER needs the OSS Cluster API.
    "redis-enterprise": Provider(VOLATILE, replicas=1, hides="maxmemory:", enforces_slots=True),
    # Dragonfly's source of INFO: `lag` counts entries of its journal.
    "dragonfly": Provider(
        replicas=1,
        hides="slave0|aof_",
        adds="dragonfly_version:df-v1.30.0\r\ncache_mode:store\r\nslave0:ip=127.0.0.1,port=6380,state=online,lag=412",
    ),
    "tells-nothing": Provider(VOLATILE, refuses=("CONFIG", "CLUSTER", "INFO", "WAIT")),
}

_IN_SCRIPTS = b"""
local real = redis
local function guard(run, fail)
  return function(name, key, ...)
    if name == 'TIME' then return %b and run(name) or fail('ERR This Redis command is not allowed from script') end
    if %b and string.match(key, '{..}') ~= string.match(KEYS[1], '{..}') then
      return fail('ERR Lua script attempted to access a non local key in a cluster node')
    end
    return run(name, key, ...)
  end
end
local redis = {call = guard(real.call, error), pcall = guard(real.pcall, real.error_reply)}
setmetatable(redis, {__index = real})
"""


class Service:
    """`calls` counts the commands that clients have sent. Set `stray_reply` to send it before a script's next reply."""

    def __init__(self, provider, redis):
        self.provider, self.redis = provider, redis
        self.calls = Counter()
        self.stray_reply = b""
        self._hashes = {}
        self._written_up_to = Counter()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def store(self, **settings):
        return {"url": f"redis://127.0.0.1:{self.port}"} | self.provider.needs | settings

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        commands, address = hiredis.Reader(), ("127.0.0.1", self.redis.nodes[0].port)
        with contextlib.suppress(OSError), client, socket.create_connection(address) as server:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := client.recv(1 << 18):
                commands.feed(data)
                while command := commands.gets():
                    client.sendall(self._answer(server, command))

    def _answer(self, server, command):
        provider, name = self.provider, command[0].decode().upper()
        self.calls[name] += 1
        if name in provider.refuses:
            return b"-ERR unknown command '%b'\r\n" % command[0]
        if name == "CLUSTER":
            return b"*1\r\n*3\r\n:0\r\n:16383\r\n*2\r\n$9\r\n127.0.0.1\r\n:%d\r\n" % self.port
        if name == "INFO":
            lines = _ask(server, command).decode().split("\r\n")[1:]
            text = "\r\n".join([*(line for line in lines if not re.match(provider.hides, line)), provider.adds])
            return b"$%d\r\n%b\r\n" % (len(text), text.encode())
        if name == "WAIT" and not provider.wait_covers_reads:
            offsets = re.findall(rb",offset=(\d+)", _ask(server, [b"INFO", b"replication"]))
            if (count := sum(int(offset) >= self._written_up_to[server] for offset in offsets)) >= int(command[1]):
                return b":%d\r\n" % count
        if name in ("EVAL", "EVALSHA"):
            slots = {key_slot(key) for key in command[3 : 3 + int(command[2])]}
            if provider.enforces_slots and not slots:
                return b"-ERR Lua scripts without any input keys are not supported.\r\n"
            if provider.enforces_slots and len(slots) > 1:
                return b"-ERR CROSSSLOT Keys in request don't hash to the same slot\r\n"
            command[1] = self._guarded(command[1]) if name == "EVAL" else self._hashes.get(command[1], command[1])
            stray, self.stray_reply = self.stray_reply, b""
            return stray + self._run_script(server, command)
        return _ask(server, command)

    def _run_script(self, server, command):
        if self.provider.wait_covers_reads:
            return _ask(server, command)
        before, reply, after = _offset(server), _ask(server, command), _offset(server)
        if after != before:
            self._written_up_to[server] = after
        return reply

    def _guarded(self, source):
        flags = (self.provider.time_in_scripts, self.provider.enforces_slots)
        guarded = _IN_SCRIPTS % tuple(b"true" if flag else b"false" for flag in flags) + source
        self._hashes[_sha(source)] = _sha(guarded)
        return guarded


def _sha(source):
    return hashlib.sha1(source).hexdigest().encode()


def _offset(server):
    return int(re.search(rb"master_repl_offset:(\d+)", _ask(server, [b"INFO", b"replication"]))[1])


def _ask(server, command):
    """The reply as it came."""
    server.sendall(hiredis.pack_command(tuple(command)))
    reader, chunks = hiredis.Reader(), []
    while reader.gets() is False:
        if not (data := server.recv(1 << 18)):
            raise ConnectionResetError
        reader.feed(data)
        chunks.append(data)
    return b"".join(chunks)


@contextlib.contextmanager
def imitate(provider, directory, relayed=False):
    provider = PROVIDERS[provider] if isinstance(provider, str) else provider
    with (
        Standalone(directory, *provider.arguments, replicas=provider.replicas, relayed=relayed) as redis,
        contextlib.closing(Service(provider, redis)) as service,
    ):
        yield service
