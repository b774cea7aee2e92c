"""deploy/compose without an engine: each service's own command and files, as processes on loopback."""

import contextlib
import re
import shutil
import sys
from urllib.parse import urlencode

from .client import Client
from .deployment import DEPLOY, image_environment, program, read_yaml
from .gateway import Gateway
from .ports import free_port
from .process import Process
from .redis_server import RedisServer

SERVICES = read_yaml("compose/compose.yaml")["services"]
GATEWAYS = [name for name, service in SERVICES.items() if "build" in service]


def mounts(service):
    """The path on the host for each path in the container, named volumes aside."""
    pairs = (volume.split(":")[:2] for volume in SERVICES[service].get("volumes", []))
    return {inside: DEPLOY / "compose" / outside for outside, inside in pairs if outside.startswith(".")}


def on_host(service, path):
    [found] = [
        outside / path[len(inside) :].lstrip("/")
        for inside, outside in mounts(service).items()
        if path.startswith(inside)
    ]
    return found


class Stack(contextlib.ExitStack):
    """Grafana is left out. Only addresses and paths are changed, and Prometheus is made to hurry."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.gateways = [Gateway(directory / name, None) for name in GATEWAYS]
        self.redis = RedisServer(directory / "redis", *SERVICES["redis"]["command"][1:])
        self.backend, self.prometheus = Client(free_port()), Client(free_port())
        self._ports = {"redis:6379": self.redis.port, "backend:3000": self.backend.port}
        self._ports["0.0.0.0:3000"] = self.backend.port
        for name, gateway in zip(GATEWAYS, self.gateways, strict=True):
            self._ports |= {f"{name}:8080": gateway.port, f"{name}:8081": gateway.admin.port}

    def start(self):
        self._start_prometheus()  # first, as it takes five seconds to look at its targets
        self.callback(self.redis.kill)
        self.redis.start()
        self._start_sample("backend").wait_until(lambda: self.backend.get("/"))
        for name, gateway in zip(GATEWAYS, self.gateways, strict=True):
            config = on_host(name, SERVICES[name]["environment"]["IDEMGW_CONFIG"])
            gateway.config_file.write_text(self._local(config.read_text()))
            gateway.env |= image_environment() | {
                "IDEMGW_CONFIG": gateway.config_file,
                "IDEMGW_LISTEN": gateway.listen,
                "IDEMGW_ADMIN_LISTEN": gateway.admin_listen,
            }
            self.callback(gateway.kill)
            gateway.start(wait=False)
        for gateway in self.gateways:
            gateway.wait_until_ready()
        self._start_sample("traffic")
        return self

    def api(self, path, **parameters):
        reply = self.prometheus.get(f"/api/v1/{path}?{urlencode(parameters)}")
        assert reply.status == 200, reply
        return reply.json["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def _local(self, text):
        return re.sub(r"[\w.-]+:\d{4}\b", lambda address: f"127.0.0.1:{self._ports[address[0]]}", text)

    def _spawn(self, name, command):
        process = Process(self.directory / name)
        self.callback(process.kill)
        process.spawn(command)
        return process

    def _start_sample(self, name):
        words = [on_host(name, word) if word[0] == "/" else self._local(word) for word in SERVICES[name]["command"][1:]]
        return self._spawn(name, [sys.executable, *words])

    def _start_prometheus(self):
        shutil.copy(on_host("prometheus", "/etc/prometheus/alerts.yml"), self.directory)
        text = self._local(on_host("prometheus", "/etc/prometheus/prometheus.yml").read_text())
        config = self.directory / "prometheus.yml"
        config.write_text(text.replace("/etc/prometheus", str(self.directory)).replace(": 5s", ": 1s"))
        listen = f"--web.listen-address=127.0.0.1:{self.prometheus.port}"
        self._spawn(
            "prometheus", [program("prometheus"), f"--config.file={config}", listen, "--storage.tsdb.path=data"]
        )
