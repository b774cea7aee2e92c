"""Redis as a ledger: standalone, behind Sentinel, or a Cluster."""

from gateway.store.redis.store import RedisStore

__all__ = ["RedisStore"]
