"""aiohttp's server faces the clients. This is the only package that knows it; the rest sees a `Client`.

aiohttp parses, keeps connections alive and runs each handler in a task that a disconnect does not cancel. Its request
and response classes are not used: they decode headers, add their own, and cannot write bytes that are not UTF-8.
"""

from gateway.proxy.listener.client import Client, Gone, date_line
from gateway.proxy.listener.server import Listener

__all__ = ["Client", "Gone", "Listener", "date_line"]
