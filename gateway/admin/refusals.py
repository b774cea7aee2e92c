"""The ways in which an operation is refused."""

import contextlib
from collections.abc import Iterator

from gateway.records.codec import Unreadable
from gateway.records.states import Refused
from gateway.store import StoreError

STATUSES = {
    "invalid": 400,
    "not_found": 404,
    "wrong_state": 409,
    "may_be_running": 409,
    "may_have_acted": 409,
    "changed": 409,
    "conflict": 409,
    "unreadable": 409,
    "store_unavailable": 503,
}
"""The HTTP status for each refusal code."""


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise Refused("unreadable", str(error)) from None
    except StoreError as error:
        doubt = "; the change may have been written, so read the record again" if error.maybe_written else ""
        raise Refused("store_unavailable", f"{error}{doubt}") from None
