"""A child process that is pinned, watched, measured and stopped."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil

CORES = sorted(os.sched_getaffinity(0))
CONTENDER_CORE, LOAD_CORE = CORES[-1], CORES[0]
_given_ports: set[int] = set()

_MOST_TRIES, _MOST_STOLEN = 4, 0.01

T = TypeVar("T")


class BenchError(Exception):
    """The run cannot go on, or its figures would not count."""


def free_port() -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def pinned(command: Sequence[str], cores: Iterable[int]) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores)), *command]


def environment() -> dict[str, str]:
    """Without a developer's IDEMGW_* settings, and with compiled bytecode, which every installed copy has."""
    dropped = ("IDEMGW_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def undisturbed(measure: Callable[[], T]) -> T:
    """Measures again while the host of a virtual machine is taking its CPUs away, which can double a figure."""
    for _ in range(_MOST_TRIES):
        before = psutil.cpu_times()
        result = measure()
        spent = [now - then for now, then in zip(psutil.cpu_times(), before, strict=True)]
        if spent[before._fields.index("steal")] <= _MOST_STOLEN * sum(spent):
            break
    return result


class Server:
    """A program that listens on a loopback port, with all its children. Its output goes to files in `home`."""

    def __init__(
        self, command: Sequence[str], port: int, home: Path, cores: Iterable[int], env: Mapping[str, str] | None = None
    ) -> None:
        self.port, self.home = port, home
        self.started = time.perf_counter()
        with (home / "stdout").open("ab") as out, (home / "stderr").open("ab") as err:
            self._child = subprocess.Popen(
                pinned(command, cores), stdout=out, stderr=err, cwd=home, env=environment() | dict(env or {})
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while self._child.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if ready():
                    return
            time.sleep(0.01)
        raise BenchError(f"{self.home.name} did not start:\n{self.last_words()}")

    def is_listening(self) -> bool:
        with socket.create_connection(("127.0.0.1", self.port)):
            return True

    def last_words(self) -> str:
        return "".join((self.home / name).read_text(errors="replace")[-2000:] for name in ("stdout", "stderr"))

    def tree(self) -> list[psutil.Process]:
        if self._child.poll() is not None:
            raise BenchError(f"{self.home.name} has exited:\n{self.last_words()}")
        root = psutil.Process(self._child.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """User and system time of every thread of every process."""
        spent = 0.0
        for process in self.tree():
            # The clock id is what clock_getcpuclockid(3) gives: nanoseconds, where /proc counts in 10 ms.
            spent += time.clock_gettime(~process.pid << 3 | 2)
            ended = process.cpu_times()
            spent += ended.children_user + ended.children_system
        return spent

    def cpu_seconds_at_rest(self) -> float:
        """The same, once work that outlives an answer is done, so that it counts too."""
        spent = self.cpu_seconds()
        for _ in range(100):
            time.sleep(0.03)
            before, spent = spent, self.cpu_seconds()
            if spent - before < 0.002:
                break
        return spent

    def rss_mb(self) -> float:
        """Resident memory of the largest process: the worker."""
        return float(max(process.memory_info().rss for process in self.tree())) / 1e6

    def stop(self) -> None:
        if self._child.poll() is not None:
            return
        tree = self.tree()
        self._child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(10)
        for process in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._child.wait()
