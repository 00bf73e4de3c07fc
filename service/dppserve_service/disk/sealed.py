"""Small JSON documents that carry the format version and their own checksum."""

from typing import Any

import orjson
from blake3 import blake3

FORMAT = 1


class BrokenSealError(Exception):
    """Stored bytes are not what was written. The message says which."""


def hash_of(value: Any) -> str:
    """The BLAKE3 hash of a JSON value."""
    return blake3(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()


def seal(value: dict[str, Any]) -> bytes:
    """`value` as one line of JSON, with "format" and "checksum" added."""
    versioned = {"format": FORMAT, **value}
    return orjson.dumps({**versioned, "checksum": hash_of(versioned)}, option=orjson.OPT_APPEND_NEWLINE)


def unseal(text: bytes | memoryview, what: str) -> dict[str, Any]:
    """The inverse of `seal`. `what` is what an error calls the document."""
    try:
        value = orjson.loads(text)
        intact = isinstance(value, dict) and value.pop("checksum", None) == hash_of(value)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        intact = False
    if not intact:
        raise BrokenSealError(f"{what} does not match its checksum")
    if (found := value.pop("format", None)) != FORMAT:
        raise BrokenSealError(f"{what} has format {found}, but this version of dppserve reads format {FORMAT}")
    return value
