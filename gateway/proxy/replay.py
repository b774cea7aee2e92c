"""A stored answer, in a form that this retry can read."""

import asyncio
import re

from msgspec.structs import replace

from gateway.identity import codings
from gateway.messages import Answer, Request, header_remover, header_value, tokens

_DECODED_INLINE = 128 << 10

_without_cookies = header_remover(b"set-cookie", b"set-cookie2")
_without_encoding = header_remover(b"content-encoding", b"content-md5", b"content-digest", b"repr-digest", b"digest")


def needs_work(answer: Answer) -> bool:
    head = answer.head.lower()
    return head.find(b"content-encoding") >= 0 or head.find(b"set-cookie") >= 0  # `in` is twice as slow on bytes


async def readable(answer: Answer, request: Request, *, cookies: bool, limit: int) -> Answer:
    """If it cannot be decoded within `limit`, it goes as it is, correctly labelled."""
    if not cookies:  # they may have been stored under an earlier setting
        answer = replace(answer, head=_without_cookies(answer.head))
    encoding = header_value(answer.head, b"content-encoding")
    if not encoding or all(
        _accepts(request.fields.get(b"accept-encoding", b""), coding) for coding in tokens(encoding)
    ):
        return answer
    try:
        try:
            body = codings.decode(answer.body, encoding, min(limit, _DECODED_INLINE))
        except codings.TooLarge:
            body = await asyncio.to_thread(codings.decode, answer.body, encoding, limit)  # these release the GIL
    except codings.TooLarge:
        return answer
    return answer if body is None else replace(answer, head=_without_encoding(answer.head), body=body)


def _accepts(header: bytes, coding: bytes) -> bool:
    """With no header any coding is allowed in theory, but such clients do not decode."""
    offers = {name.strip(): weight for name, _, weight in (offer.partition(b";") for offer in tokens(header))}
    weight = offers.get(coding, offers.get(b"*"))
    return weight is not None and not re.fullmatch(rb"\s*q=0(\.0*)?", weight)
