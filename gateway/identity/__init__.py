"""Who is asking, under which key, for what. Everything hashed here is part of the record format."""

from gateway.identity.callers import Absent
from gateway.identity.identifier import Identifier, Identity, record_id

__all__ = ["Absent", "Identifier", "Identity", "record_id"]
