"""Decides whether a request is a retry of the recorded one, from the same caller."""

from typing import Literal

import msgspec

from gateway.identity import Identity, binding
from gateway.identity.fingerprint import differing_fields
from gateway.identity.names import Kind
from gateway.records.record import Record

_MOST_NAMES = 12
_VERIFY = (
    "The credential was refreshed, or this is a different caller. To tell which, verify callers, for example with "
    "`caller: {ask: GET /me}` or `caller: {jwt: ...}`."
)


class Difference(msgspec.Struct, frozen=True, gc=False):
    """Why a request is refused. The names and the hint are for the log, so they never hold a value."""

    code: Literal["credential_changed", "key_reused"]
    names: list[str] | None = None
    hint: str = ""


def difference(record: Record, identity: Identity) -> Difference | None:
    """Compares the caller first, so that a different caller learns nothing about the recorded request."""
    if not record.binding:  # release 0.1 wrote it
        identity = identity.as_former(identity.id)
        if record.credential != identity.credential and not (record.verified and identity.verified):
            return Difference("credential_changed", hint=_VERIFY)
    elif record.binding != identity.binding and (found := _other_caller(record, identity)):
        return found
    if record.fingerprint == identity.fingerprint or record.exact == identity.exact_under(record.covers):
        return None
    if not (record.field_digests and identity.field_digests):
        return Difference("key_reused")
    names = differing_fields(record.field_digests, identity.field_digests)
    return Difference("key_reused", names, _fingerprint_hint(names))


def _other_caller(record: Record, identity: Identity) -> Difference | None:
    if not (identity.binding and identity.names):
        return Difference("credential_changed", hint=_VERIFY)
    first, second = binding.decode(record.binding), binding.decode(identity.binding)
    waived = (Kind.SECRET,) * (record.verified and identity.verified) + (Kind.UNKNOWN,) * identity.waives_unknown
    labels = [
        label
        for label in sorted(first.digests.keys() | second.digests.keys())
        if first.digests.get(label) != second.digests.get(label)
        and not label.startswith(waived)
        and not identity.names.excuses(label)
    ]
    if first.omits_unknown and not identity.waives_unknown:
        # The record did not keep its unknown headers and cookies, so they cannot be compared.
        labels = [label for label in labels if not label.startswith(Kind.UNKNOWN)] or ["unknown others *"]
    if not labels:
        return None
    covered = {name.decode() for name in (*record.covers, *identity.covers)}
    parts = [label.split(" ") for label in labels]
    if all(kind != Kind.SECRET and place == "header" and name in covered for kind, place, name in parts):
        return Difference("key_reused", [f"header {name}" for _, _, name in parts])
    return Difference("credential_changed", labels[:_MOST_NAMES], _caller_hint(parts))


def _caller_hint(parts: list[list[str]]) -> str:
    kinds, names = {kind for kind, _, _ in parts}, [name for _, _, name in parts]
    setting = ""
    if len(names) <= _MOST_NAMES and all(name.strip("*-_.") for name in names):
        setting = "`incidental: [{}]`".format(", ".join(f'"{name}"' if "*" in name else name for name in names))
    if Kind.ACCOUNT in kinds:
        text = "Another account or user sent this key, so the refusal is probably right."
        risk = f" {setting} would allow it, at the risk that one account gets another's response."
        return text + risk if setting and Kind.SECRET not in kinds else text
    if Kind.SECRET in kinds:
        is_signature = all("signature" in name or "hmac" in name for kind, _, name in parts if kind == Kind.SECRET)
        risk = f" {setting} would allow it too, at the risk that a request with a false signature gets the response."
        return _VERIFY + risk if setting and is_signature else _VERIFY
    waiver = "They may change if the request has a secret or a verified caller, and its key holds a random UUID."
    allowing = f" If they do not, {setting} allows this." if setting else ""
    return f"These names may identify the caller.{allowing} {waiver}"


def _fingerprint_hint(names: list[str]) -> str:
    if not names or len(names) > _MOST_NAMES or not all(name.startswith("$.") for name in names):
        return ""
    paths = ", ".join(f'"{name}"' for name in names)
    return (
        f"`fingerprint: {{ignore: [{paths}]}}` would allow this, "
        "at the risk that a request with other values there gets the first one's response."
    )
