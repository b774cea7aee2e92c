"""The only code that writes records. It uses compare-and-set, and decides again if another writer was faster."""

from gateway.ledger.ledger import Claim, Existing, Ledger
from gateway.ledger.record_store import Found, RecordStore

__all__ = ["Claim", "Existing", "Found", "Ledger", "RecordStore"]
