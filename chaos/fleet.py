"""The gateways under test, and what their logs give away."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from chaos import mutants, routes
from tests.support import Gateway, eventually
from tests.support.gateway import environment

ADMIN_TOKEN = "the-token-of-the-fault-campaign"
TREE = Path(__file__).resolve().parent.parent
_ALARMS = ("internal_error", "answer_after_release", "reload_refused", "store_lost_records")
_KEPT = (*_ALARMS, "worker_started", "worker_died", "reloaded", "reconcile")


class Setup(NamedTuple):
    """What all the gateways have in common."""

    upstreams: dict[str, str]
    store: dict
    mutants: tuple[str, ...]
    earlier_code: Path | None


class Member(Gateway):
    """Runs the earlier code until it is upgraded, and then the code of this tree, whatever else is installed."""

    def __init__(self, number: int, directory: Path, workers: int, setup: Setup) -> None:
        super().__init__(directory, None, env={"TMPDIR": directory, mutants.VARIABLE: " ".join(setup.mutants)})
        self.number = number
        self.killed_workers: set[int] = set()
        self._workers, self._setup = workers, setup
        self._lines: list[dict] = []
        self._log_read = 0
        self._install(setup.earlier_code)

    def upgrade(self) -> None:
        """It takes effect at the next start."""
        self._install(None)

    def forget_internal_errors(self) -> None:
        self._lines = [line for line in self._events() if line["event"] != "internal_error"]

    def _install(self, earlier_code: Path | None) -> None:
        self.is_old, self.env["PYTHONPATH"] = earlier_code is not None, earlier_code or TREE
        self.write_config(
            {
                "upstream": self._setup.upstreams["backend"],
                "workers": self._workers,
                "store": self._setup.store | {"timeout": "3s", "quarantine": "2s"},
                "caller": {"header": "X-Tenant-Id"},
                "admin": {"token": ADMIN_TOKEN},
                "log": {"requests": False},
                "routes": routes.settings(self._setup.upstreams, is_old=self.is_old),
            }
        )

    def spawn(self, command: list, *arguments: object) -> None:
        module = "chaos.mutants" if self._setup.mutants and not self.is_old else "gateway"
        super().spawn([module if word == "gateway" else word for word in command], *arguments)

    def source(self) -> str:
        """Where its processes import `gateway` from."""
        command = [sys.executable, "-c", "import gateway; print(*gateway.__path__)"]
        return subprocess.check_output(command, env=environment(self.env), cwd=self.directory, text=True).strip()

    def bring_up(self) -> None:
        """As a service manager would: a gateway refuses to start while the store is down."""

        def is_up() -> bool:
            if not self.running:
                self.kill()
                self.start(wait=False)
            return self.admin.get("/readyz").status == 200

        eventually(is_up, timeout=120, interval=0.1)

    def worker_pids(self) -> list[int]:
        if self.config["workers"] == 1:
            return [self.pid]
        return [line["pid"] for line in self.logs_of("worker_started") if self._owns(line["pid"])]

    def logs_of(self, event: str) -> list[dict]:
        return [line for line in self._events() if line["event"] == event]

    def incidents(self) -> Iterator[str]:
        for line in self._events():
            # A worker that cannot start gives a cause, which is that the store is down.
            was_killed = line.get("pid") in self.killed_workers and line.get("exit_code") == -signal.SIGKILL
            crashed = line["event"] == "worker_died" and not (line["cause"] or was_killed)
            if crashed or line["event"] in _ALARMS:
                yield msgspec.json.encode(line).decode()
        if (start := self.stderr.find("Traceback")) >= 0:
            yield f"a traceback in {self.directory / 'stderr'}: {self.stderr[start : start + 2000]}"

    def _owns(self, pid: int) -> bool:
        with contextlib.suppress(ProcessLookupError):
            return os.getpgid(pid) == self.pid
        return False

    def _events(self) -> list[dict]:
        """The log lines that matter here. The log grows long, so each line is read only once."""
        with (self.directory / "stdout").open("rb") as log:
            log.seek(self._log_read)
            text = b"".join(log.read().rpartition(b"\n")[:2])
        self._log_read += len(text)
        for line in text.splitlines():
            with contextlib.suppress(msgspec.DecodeError):  # a kill can cut a line short
                if (entry := msgspec.json.decode(line))["event"] in _KEPT:
                    self._lines.append(entry)
        return self._lines
