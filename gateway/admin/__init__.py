"""The listener for operators."""

from gateway.admin.server import Admin
from gateway.admin.status import Status

__all__ = ["Admin", "Status"]
