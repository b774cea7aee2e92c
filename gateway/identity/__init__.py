"""Identifies a request: its caller, its key and its fingerprint. Every hash here is part of the record format."""

from gateway.identity.callers import Absent
from gateway.identity.identifier import Identifier, Identity, record_id

__all__ = ["Absent", "Identifier", "Identity", "record_id"]
