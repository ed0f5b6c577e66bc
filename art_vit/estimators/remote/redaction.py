"""Hiding secrets in a server's text, which may quote our request in any of the usual encodings."""

import base64
import html
import re
from collections.abc import Iterable
from urllib.parse import unquote

_HIDDEN = "***"
_SHORTEST_SECRET = 4  # the 5 of `?top_k=5` is not worth hiding wherever it occurs
_PIECE = 8  # a part of a secret is hidden from this length on, since servers cut long text short
_NESTED_ENCODINGS = 3
_WORD = re.compile(r"""[^\s"',{}\[\]]+""")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}))")
# Line wraps, UTF-16 and the two alphabets of base64 differ in these.
_VARYING = re.compile(r"[\s\0\\+/_=-]")


def redacted(text: str, secrets: Iterable[str]) -> str:
    """Replace each word that holds a part of a secret. If a secret spans several words, replace the whole text."""
    spellings = [_canonical(spelling) for secret in secrets for spelling in _spellings(secret)]
    pieces = {
        spelling[start : start + _PIECE]
        for spelling in spellings
        if len(spelling) >= _SHORTEST_SECRET
        for start in range(max(1, len(spelling) - _PIECE + 1))
    }

    def hidden(part: str) -> str:
        canonical = _canonical(part)
        return _HIDDEN if any(piece in canonical for piece in pieces) else part

    return hidden(_WORD.sub(lambda word: hidden(word[0]), text))


def _spellings(secret: str) -> list[str]:
    if len(secret) < _SHORTEST_SECRET:
        return []
    raw = secret.encode()
    # Base64 encodes groups of three bytes, which may start anywhere in the secret.
    groups = [raw[start : len(raw) - (len(raw) - start) % 3] for start in range(3)]
    return [secret, raw.hex(), *(base64.b64encode(group).decode() for group in groups)]


def _canonical(text: str) -> str:
    """Undo the escapes of URLs, HTML, JSON and Python."""
    for _ in range(_NESTED_ENCODINGS):
        text = _ESCAPE.sub(lambda escape: chr(int(escape[1] or escape[2], 16)), html.unescape(unquote(text)))
    return _VARYING.sub("", text).casefold()
