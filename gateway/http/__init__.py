"""HTTP/1.1 for both sides of the gateway. llhttp validates every head and finds the end of every body.

A `Channel` moves the bytes of one connection, a `Parser` finds the messages in them, and `Incoming` reads the body of
one message. `Client` is one request from a client and its response. `Exchange` is one request to the backend and its
response.
"""

from gateway.http.client import Client, Gone
from gateway.http.exchange import Exchange, Failure, Lost, NotSent, Overdue
from gateway.http.listener import Listener

__all__ = ["Client", "Exchange", "Failure", "Gone", "Listener", "Lost", "NotSent", "Overdue"]
