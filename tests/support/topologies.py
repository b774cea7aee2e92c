"""Redis as it is deployed: alone, with replicas, under Sentinel, as a Cluster. Each is made of real servers.

    with Sentinels(directory, "--appendonly", "yes") as redis:
        gateway = start_gateway({"upstream": backend.url, "store": redis.store()})
        redis.primary.kill()

Extra arguments go to every data server. `tls=authority` makes all links TLS, with client certificates.
`relayed=True` puts a `Relay` in front of each data server (`node.relay`), which is the address that it announces.
"""

import contextlib
import shutil
import time

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from .ports import free_port
from .process import Process
from .relay import Relay
from .timing import PATIENCE, eventually

SLOTS = 16384


class Node(Process):
    """One redis-server. Clients and other nodes know it by `port`; `admin` always reaches it directly."""

    def __init__(self, directory, *arguments, tls=None, relayed=False):
        super().__init__(directory)
        self.own_port = free_port()
        self.relay = Relay(self.own_port) if relayed else None
        self.port = self.relay.port if relayed else self.own_port
        self.address = f"127.0.0.1:{self.port}"
        self.arguments = list(arguments)
        self._listening, options = ["--port", self.own_port], {}
        if tls:
            cert, key = tls.issue()
            self._listening = ["--port", 0, "--tls-port", self.own_port, "--tls-ca-cert-file", tls.path]
            self._listening += ["--tls-cert-file", cert, "--tls-key-file", key]
            self._listening += ["--tls-replication", "yes", "--tls-cluster", "yes"]
            options = {"ssl": True, "ssl_ca_certs": str(tls.path), "ssl_certfile": str(cert), "ssl_keyfile": str(key)}
        self.admin = redis.Redis(
            "127.0.0.1", self.own_port, protocol=2, socket_timeout=PATIENCE, retry=Retry(NoBackoff(), 1), **options
        )

    def start(self, *more):
        """Also after `kill`. `more` is for this run only."""
        program = shutil.which("redis-server")
        assert program, "these tests need redis-server on the PATH; `make test` installs it"
        self.spawn([program, *self.arguments, *self._listening, "--bind", "127.0.0.1", *more])
        self.wait_until(lambda: self.ask("PING"))
        return self

    def ask(self, *command):
        """The reply, or None while the server is down or loading."""
        with contextlib.suppress(redis.ConnectionError):
            return self.admin.execute_command(*command)
        return None

    def info(self, name):
        return (self.ask("INFO") or {}).get(name)

    @property
    def is_primary(self):
        return self.running and self.info("role") == "master"

    def wait_for_replicas(self, count):
        """Until they acknowledge writes, which is a moment after they are listed."""

        def acknowledge():
            pipeline = self.admin.pipeline(transaction=False).publish("topologies", "")
            states = [value["state"] for name, value in self.admin.info().items() if name[5:].isdigit()]
            return (
                states.count("online") >= count and pipeline.execute_command("WAIT", count, 100).execute()[1] >= count
            )

        eventually(acknowledge)

    def close(self):
        self.kill()
        self.admin.close()
        if self.relay:
            self.relay.close()


class Standalone:
    """A primary and `replicas` replicas. `nodes` are the data servers."""

    def __init__(self, directory, *arguments, replicas=0, tls=None, relayed=False):
        self.directory = directory
        self.nodes = []
        self._arguments = ["--save", "", "--repl-diskless-sync-delay", 0, *arguments]
        self._replicas, self._tls, self._relayed = replicas, tls, relayed
        self._started = []

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for node in self._started:
            node.close()

    def store(self, login="", **settings):
        """The gateway's `store` section. `login` is "USER:PASSWORD"."""
        first, *others = self._entrances()
        section = {"url": f"{'rediss' if self._tls else 'redis'}://{login}{'@' if login else ''}{first.address}"}
        if others:
            section["nodes"] = [node.address for node in others]
        if self._tls:
            cert, key = self._tls.issue()
            section |= {"ca": str(self._tls.path), "cert": str(cert), "key": str(key)}
        return section | settings

    @property
    def primaries(self):
        """Do not ask while a node is frozen."""
        return [node for node in self.nodes if node.is_primary]

    @property
    def primary(self):
        return self.primaries[0]

    @property
    def replicas(self):
        return [node for node in self.nodes if node.running and not node.is_primary]

    def everywhere(self, *command):
        return [node.admin.execute_command(*command) for node in self.nodes if node.running]

    def _entrances(self):
        return self.nodes[:1]

    def _build(self):
        primary = self._add_node()
        for _ in range(self._replicas):
            self._add_node("--replicaof", "127.0.0.1", primary.port)
        primary.wait_for_replicas(self._replicas)

    def _add_node(self, *arguments):
        node = Node(
            self.directory / f"node-{len(self.nodes)}",
            *self._arguments,
            *arguments,
            tls=self._tls,
            relayed=self._relayed,
        )
        node.arguments += self._announcement(node)
        self.nodes.append(node)
        self._started.append(node)
        return node.start()

    def _announcement(self, node):
        return ["--replica-announce-port", node.port]


class Sentinels(Standalone):
    """`down_after` is in milliseconds. Keep it long unless the test kills a primary, or load causes a failover."""

    MASTER = "ledger"

    def __init__(self, directory, *arguments, replicas=1, sentinels=1, down_after=20_000, **options):
        super().__init__(directory, *arguments, replicas=replicas, **options)
        self.sentinels = []
        self._count, self._down_after = sentinels, down_after

    def store(self, login="", **settings):
        return super().store(login, **{"sentinel": self.MASTER} | settings)

    @property
    def primary(self):
        """According to the first Sentinel that is running."""
        port = int(self._tell("GET-MASTER-ADDR-BY-NAME")[1])
        return next(node for node in self.nodes if node.port == port)

    def fail_over(self):
        """Returns the new primary. The old one stays writable for some seconds more."""
        old = self.primary

        def begun():
            with contextlib.suppress(redis.ResponseError):  # no replica is fit yet, or one is under way
                return self._tell("FAILOVER")

        eventually(begun)
        return self.wait_for_primary_other_than(old)

    def wait_for_primary_other_than(self, old):
        eventually(lambda: self.primary is not old)
        return self.primary

    def _tell(self, command):
        sentinel = next(sentinel for sentinel in self.sentinels if sentinel.running)
        return sentinel.admin.execute_command("SENTINEL", command, self.MASTER)

    def _entrances(self):
        return self.sentinels

    def _build(self):
        super()._build()
        for number in range(self._count):
            directory = self.directory / f"sentinel-{number}"
            sentinel = Node(directory, directory / "sentinel.conf", "--sentinel", tls=self._tls)
            (directory / "sentinel.conf").write_text(
                f"sentinel monitor {self.MASTER} 127.0.0.1 {self.nodes[0].port} {self._count // 2 + 1}\n"
                f"sentinel down-after-milliseconds {self.MASTER} {self._down_after}\n"
                f"sentinel failover-timeout {self.MASTER} 3000\n"
            )
            self.sentinels.append(sentinel)
            self._started.append(sentinel)
            sentinel.start()
        for sentinel in self.sentinels:
            eventually(lambda sentinel=sentinel: self._knows_everybody(sentinel))

    def _knows_everybody(self, sentinel):
        state = sentinel.admin.sentinel_master(self.MASTER)
        return (state["num-slaves"], state["num-other-sentinels"]) == (self._replicas, self._count - 1)


class Cluster(Standalone):
    """`shards` primaries with `replicas` replicas each. `down_after` is as for `Sentinels`."""

    def __init__(self, directory, *arguments, shards=3, down_after=20_000, **options):
        settings = ["--cluster-enabled", "yes", "--cluster-node-timeout", down_after]
        super().__init__(directory, *settings, "--cluster-replica-validity-factor", 0, *arguments, **options)
        self._shards = shards

    def owner(self, key):
        """The primary that holds this key, or this slot."""
        slot = key if isinstance(key, int) else key_slot(key)
        ranges = self.primary.admin.execute_command("CLUSTER", "SLOTS")
        port = next(nodes[0][1] for first, last, *nodes in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def replicas_of(self, primary):
        return [node for node in self.replicas if node.info("master_port") == primary.port]

    def fail_over(self, primary):
        """The planned kind. Returns the new primary."""
        replica = self.replicas_of(primary)[0]
        replica.admin.execute_command("CLUSTER", "FAILOVER")
        eventually(lambda: replica.is_primary)
        return replica

    def move_slot(self, slot, target, pause=0):
        """As `redis-cli --cluster reshard` does it, with `pause` seconds between batches of keys."""
        source = self.owner(slot)
        if source is target:
            return
        target.admin.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", _id(source))
        source.admin.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", _id(target))
        while keys := source.admin.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10):
            source.admin.execute_command("MIGRATE", "127.0.0.1", target.own_port, "", 0, 5000, "KEYS", *keys)
            time.sleep(pause)
        for node in dict.fromkeys([target, source, *self.primaries]):
            node.admin.execute_command("CLUSTER", "SETSLOT", slot, "NODE", _id(target))

    def wait_until_healthy(self):
        def agree():
            running = [node for node in self.nodes if node.running]
            views = [sorted(entry[:3] for entry in node.ask("CLUSTER", "SLOTS") or []) for node in running]
            states = [node.ask("CLUSTER", "INFO") or b"" for node in running]
            return all(view == views[0] for view in views) and all(b"cluster_state:ok" in state for state in states)

        eventually(agree)

    def _entrances(self):
        return self.nodes[: self._shards]

    def _announcement(self, node):
        node.bus_port = free_port()
        announced = "--cluster-announce-tls-port" if self._tls else "--cluster-announce-port"
        return ["--cluster-port", node.bus_port, announced, node.port, "--cluster-announce-ip", "127.0.0.1"]

    def _build(self):
        nodes = [self._add_node() for _ in range(self._shards * (1 + self._replicas))]
        primaries = nodes[: self._shards]
        for number, node in enumerate(nodes):
            node.admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            if node in primaries:
                first, last = SLOTS * number // self._shards, SLOTS * (number + 1) // self._shards - 1
                node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
        for number, node in enumerate(nodes):  # everybody meets everybody, which is quicker than gossip
            for other in nodes[:number]:
                node.admin.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        for number, node in enumerate(nodes[self._shards :]):
            leader = _id(primaries[number % self._shards])
            eventually(lambda node=node, leader=leader: leader in node.ask("CLUSTER", "NODES"))
            node.admin.execute_command("CLUSTER", "REPLICATE", leader)
        self.wait_until_healthy()
        for primary in primaries:
            primary.wait_for_replicas(self._replicas)
        # A replica that the others have not heard of cannot win their votes.
        expected = self._shards * self._replicas
        eventually(lambda: all(node.ask("CLUSTER", "NODES").count(b"slave") == expected for node in nodes))


def _id(node):
    return node.admin.execute_command("CLUSTER", "MYID")


TOPOLOGIES = {"standalone": Standalone, "sentinel": Sentinels, "cluster": Cluster}
