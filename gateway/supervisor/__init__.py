"""The main process: start-up, signals, reloads, the admin listener and background work.

With one worker it serves the traffic too. Nothing here may import prometheus-client before `serve` has prepared for it.
"""

import contextlib
import os
import resource
import socket
from collections.abc import Callable
from importlib.util import find_spec

from gateway.config import Config
from gateway.config.values import Address
from gateway.supervisor import metrics_folder
from gateway.supervisor.cpus import worker_count


class StartupError(Exception):
    pass


def serve(config: Config, reload: Callable[[], Config]) -> None:
    """Returns once drained. Raises StartupError, ConfigError or StoreError."""
    if config.tracing and not (find_spec("opentelemetry") and find_spec("opentelemetry.exporter")):
        raise StartupError("`tracing` needs the otel extra; install the gateway as '.[otel]'")
    if config.drain_dir and not os.access(config.drain_dir, os.W_OK | os.X_OK):
        raise StartupError(f"`drain_dir` {config.drain_dir} is not a folder that the gateway can write to")
    _raise_file_limit()
    workers = worker_count(config.workers)
    with contextlib.ExitStack() as stack:
        listening = stack.enter_context(_bind(config.listen, "listen"))
        admin = stack.enter_context(_bind(config.admin.listen, "admin.listen"))
        os.environ.pop(metrics_folder.VARIABLE, None)  # one that was meant for another program
        if workers > 1:
            try:
                stack.enter_context(metrics_folder.created())
            except OSError as error:
                raise StartupError(
                    f"several workers need a temporary folder for their metrics; set TMPDIR: {error}"
                ) from None
        import uvloop

        from gateway.supervisor.main import Supervisor

        uvloop.run(Supervisor(config, reload, workers).run(listening, admin))


def _bind(address: Address, setting: str) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        if address.host == "localhost":
            family, where = socket.AF_INET, ("127.0.0.1", address.port)
        return socket.create_server(where, family=family, backlog=4096, dualstack_ipv6=address.host == "::")
    except (OSError, ValueError) as error:
        code = getattr(error, "errno", None)
        reason = os.strerror(code) if code and code > 0 else error
        flag = "--" + setting.replace(".", "-")
        raise StartupError(
            f"cannot listen on {address}: {reason}; choose another address with `{setting}` or {flag}"
        ) from None


def _raise_file_limit() -> None:
    """The usual soft limit of 1024 is too low for a proxy."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 65536)), hard))
