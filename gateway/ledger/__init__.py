"""Decide, swap, and decide again if somebody was quicker: the only writer of records."""

from gateway.ledger.ledger import Claim, Ledger, NotClaiming, Standing
from gateway.ledger.shelf import Found, Shelf

__all__ = ["Claim", "Found", "Ledger", "NotClaiming", "Shelf", "Standing"]
