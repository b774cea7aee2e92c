"""On a route with a `protocol`, the operation says whether a request is guarded, and may hold its key."""

from msgspec.structs import replace

from gateway.config import Route
from gateway.config.identity import RequestSettings
from gateway.identity.body import Body, BodyRules
from gateway.identity.callers import Absent
from gateway.identity.keys import Found, KeyRule, parse_key
from gateway.identity.operations import OperationReader
from gateway.messages import Request
from gateway.problems import Problem
from gateway.protocols import Guarded, NotGuarded, Operation, Protocol


class OperationWithoutKey(Absent):
    def __init__(self, operation: Operation, reason: str) -> None:
        super().__init__("key_missing", reason)
        self.operation = operation


class ProtocolRule:
    def __init__(self, protocol: Protocol, route: Route, key: KeyRule) -> None:
        self.route = route.model_copy(update={"incidental": (*route.incidental, *protocol.incidental)})
        # If the route sets `key`, the protocol's own key fields are not used.
        self.key_places = protocol.key_places if route.key == RequestSettings.model_validate({}).key else ""
        self._protocol = protocol
        self._key = key

    def body_rules(self, rules: BodyRules, request: Request) -> BodyRules:
        reader = OperationReader(self._protocol, request.method, request.query, rules.json_depth, rules.number_length)
        return replace(rules, reader=reader)

    def key(self, request: Request, body: Body) -> Found | None:
        """Used instead of `KeyRule.before_body`. Raises NotGuarded or Problem."""
        operation = body.operation
        assert operation
        self._protocol.remember(operation)
        if operation.guarded is Guarded.NEVER:
            raise NotGuarded(operation)
        if self.key_places and operation.keys and not operation.unreadable:
            return self._own_key(request, operation.keys)
        try:
            for source in self._key.sources:
                source.values(request, body)
        except Absent as absent:
            if operation.guarded is Guarded.WITH_KEY:
                raise NotGuarded(operation) from None
            reason = absent.reason
            if operation.unreadable:
                reason = f"The operation could not be read, so it is guarded: {operation.unreadable}. {reason}"
                if operation.keys:  # it seems to have a key, so it must not be treated as a request without one
                    raise Problem("key_invalid", reason) from None
            elif self.key_places:
                reason = f"{reason.removesuffix('.')}, or as {self.key_places}."
            raise OperationWithoutKey(operation, reason) from None
        return self._key.before_body(request)

    def _own_key(self, request: Request, sent: tuple[str | None, ...]) -> Found:
        key = parse_key(sent[0])
        in_header = None if self._key.headers.isdisjoint(request.fields) else self._key.before_body(request)
        if len(sent) > 1 or (in_header and in_header.text != key):
            raise Problem("key_invalid", "The request has two different keys.")
        return in_header or Found(key, key != sent[0])
