"""Keeps a worker within the system's limit on open files."""

import contextlib
import resource

from gateway.config import Config

_SPARE = 64
"""Files reserved for the store, the admin listener, logs and helper processes."""
_FOR_EACH_CLIENT = 3
"""The client's connection, the backend's, and one for a late backend call or a client that is being refused."""


def raise_limit(config: Config) -> int:
    """Raises the limit on open files and returns it. The usual soft limit of 1,024 is too low for a proxy."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(65536, needed_for(config))
    if soft == resource.RLIM_INFINITY:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def needed_for(config: Config) -> int:
    return _SPARE + _FOR_EACH_CLIENT * config.limits.connections


def within_limit(config: Config, files: int) -> Config:
    """Returns the config with `limits.connections` lowered to fit in `files` open files."""
    if needed_for(config) <= files:
        return config
    connections = max(1, (files - _SPARE) // _FOR_EACH_CLIENT)
    return config.model_copy(update={"limits": config.limits.model_copy(update={"connections": connections})})
