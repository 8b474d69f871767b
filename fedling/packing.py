"""Typed records to bytes and back, with a limit wherever bytes can grow."""

import hashlib
from functools import cache
from typing import Any, TypeVar

import msgspec
import zstandard

from fedling.errors import FormatError

DIGEST_BYTES = 8

T = TypeVar("T")


def pack(record: object) -> bytes:
    return msgspec.msgpack.encode(record)


def unpack(data: bytes, kind: type[T]) -> T:
    record: T = unpack_union(data, kind)
    return record


def unpack_union(data: bytes, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"malformed: {str(error)[:120]}") from error


@cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)


def decompress(data: bytes, limit_bytes: int) -> bytes:
    """Opens one zstd frame. The frame must state its size, so a bomb is refused unopened."""
    try:
        size = zstandard.frame_content_size(data)
        if not 0 <= size <= limit_bytes:
            raise FormatError(f"oversized: unpacks to more than {limit_bytes} bytes")
        return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"malformed: {error}") from error


def digest(*parts: bytes | memoryview) -> bytes:
    """Names content and detects damage. It authenticates nothing: sessions do that."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.digest()[:DIGEST_BYTES]


def with_digest(body: bytes) -> bytes:
    return digest(body) + body


def checked_body(data: bytes, subject: object) -> bytes:
    """Undoes `with_digest`."""
    if digest(body := data[DIGEST_BYTES:]) != data[:DIGEST_BYTES]:
        raise FormatError(f"{subject} is damaged or cut short; copy it again")
    return body
