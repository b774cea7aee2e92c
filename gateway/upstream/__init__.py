"""The hop to the backend. An exchange ends Answered, NotSent or Lost, and Lost unless it can prove NotSent.

It never resends, follows a redirect, keeps a cookie or decodes a body. llhttp does all of the parsing.
"""

from gateway.upstream.exchange import Exchange, Lost, NotSent, Overdue
from gateway.upstream.pool import Upstream

__all__ = ["Exchange", "Lost", "NotSent", "Overdue", "Upstream"]
