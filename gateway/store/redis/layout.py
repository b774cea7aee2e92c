"""The names of keys, and the scripts that work on them.

A record and its index entry share one of 256 hash tags, chosen by the first byte of the id, so one script can change
both in a Cluster too. A group is the buckets that one script call may touch: one in a Cluster, all of them elsewhere.
"""

import hashlib
from importlib.resources import files
from typing import NamedTuple

BUCKETS = range(256)


class Script(NamedTuple):
    source: bytes
    sha: bytes

    @classmethod
    def named(cls, name: str) -> "Script":
        source = (files(__package__) / f"{name}.lua").read_bytes()
        return cls(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())


SWAP, LIST, CENSUS, PERMISSIONS = map(Script.named, ("swap", "list", "census", "permissions"))


class Layout:
    def __init__(self, namespace: str) -> None:
        self.prefixes = [f"idemgw:{namespace}:{{{bucket:02x}}}:".encode() for bucket in BUCKETS]
        self.indexes = [prefix + b"open" for prefix in self.prefixes]
        self.markers = [prefix + b"marker" for prefix in self.prefixes]
        self.key_pattern = f"idemgw:{namespace}:*"
        self.record_pattern = f"idemgw:{namespace}:{{??}}:" + "?" * 32
