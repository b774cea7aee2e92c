"""Finds one message at a time in a connection's bytes. Nothing here does I/O."""

import enum
import re

import httptools

_find_blank_line = re.compile(rb"\n\r?\n").search
_MOST_CHUNK_FRAMING = 64 << 10  # extensions and trailers, which httptools would collect without limit
_MOST_STEPS = 2000  # a body of blank lines takes a step for each, so it is read a little at a time


class Malformed(Exception):
    """The bytes are not HTTP. The message never quotes them, since they can hold a credential."""


class TooLarge(Malformed):
    pass


class Cut(Exception):
    """The connection ended in the middle of a message."""


class Framing(enum.Enum):
    """How the end of a body is found."""

    LENGTH = enum.auto()
    CHUNKS = enum.auto()
    CLOSE = enum.auto()


class Parser:
    """Feeds llhttp one message at a time. Whatever follows that message stays in `unread`."""

    def __init__(self) -> None:
        self.unread = b""
        self.is_complete = True
        self.keep_alive = True
        self.framing = Framing.LENGTH
        self.remaining = 0
        """The bytes of body still to come, if the message has a length."""
        self._searched = self._chunk_framing = 0
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._llhttp: httptools.HttpRequestParser | httptools.HttpResponseParser

    def take_body(self) -> bytes:
        """More of the body. It is empty only if no more has arrived. Raises Malformed."""
        data = self.unread
        if self.is_complete or not data:
            return b""
        if self.framing is Framing.CHUNKS:
            return self._take_chunks(data)
        if self.framing is Framing.CLOSE:
            self.unread = b""
            return data
        body, self.unread = data[: self.remaining], data[self.remaining :]
        self.remaining -= len(body)
        self._llhttp.feed_data(body)
        self._pieces.clear()
        return body

    def end(self) -> None:
        """The peer has ended the connection in an orderly way. Raises Cut."""
        if self.framing is not Framing.CLOSE:
            raise Cut
        self.is_complete = True

    def read_until_close(self) -> None:
        self.framing, self.is_complete, self.keep_alive = Framing.CLOSE, False, False

    def close(self) -> None:
        """Breaks the reference cycle with llhttp, which the garbage collector would be slow to free."""
        self.unread = b""
        del self._llhttp

    def _take_head(self, largest: int) -> bytes:
        """Empty if it has not all arrived. Raises TooLarge."""
        data = self.unread
        found = _find_blank_line(data, self._searched)
        if (end := found.end() if found else len(data)) > largest:
            raise TooLarge
        if not found:
            self._searched = end - 2
            return b""
        self.unread, self._searched, self.is_complete = data[end:], 0, False
        return data[:end]

    def _take_chunks(self, data: bytes) -> bytes:
        start = steps = 0
        try:
            while start < len(data) and not self.is_complete and not (steps > _MOST_STEPS and self._pieces):
                # Only a blank line can end the message. Its first bytes may have come with the read before.
                if not (end := data.find(b"\n", start, start + 2) + 1):
                    end = found.end() if (found := _find_blank_line(data, start)) else len(data)
                self._llhttp.feed_data(data[start:end])
                start, steps = end, steps + 1
        except httptools.HttpParserError:
            raise Malformed from None
        body, self.unread = b"".join(self._pieces), data[start:]
        self._pieces.clear()
        self._chunk_framing = 0 if body or self.is_complete else self._chunk_framing + start
        if self._chunk_framing > _MOST_CHUNK_FRAMING:
            raise Malformed
        return body

    # httptools calls these, and `on_body`

    def on_headers_complete(self) -> None:
        self.keep_alive = self._llhttp.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = True
