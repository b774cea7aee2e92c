"""The `idemgw` command. Each command imports what it needs when it runs, so that the others start quickly."""

import atexit
import gc
import os
import signal


def main() -> None:
    # As PID 1, a process ignores signals that have no handler. This one serves until the supervisor sets its own.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    # Imports make many objects and no garbage, so collecting during them, or at the exit, only wastes time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Pydantic would search every installed package for plugins. That is slow, and a plugin would see our secrets.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"
    from gateway.cli.app import app  # not at the top: worker processes import this module too

    app(prog_name="idemgw")
