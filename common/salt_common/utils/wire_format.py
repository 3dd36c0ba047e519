"""Walks protobuf's wire format, to measure a message from a peer before it is parsed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZE_BY_WIRE_TYPE = {1: 8, 5: 4}
_MAX_TAG = (1 << 32) - 1
_MAX_VARINT_BYTES = 10


class EncodedField(NamedTuple):
    """One field of a serialized message.

    Attributes:
        descriptor: Its FieldDescriptor, or None if the schema has no field of that number.
        header_bytes: The size of its tag, and of its length prefix or scalar value.
        payload_bytes: The size of its string, bytes or packed values. It is 0 for a scalar, and for a nested message,
            whose fields are yielded separately.
    """

    descriptor: Any
    header_bytes: int
    payload_bytes: int


def iterate_fields(content: bytes | memoryview, message_descriptor: Any) -> Iterator[EncodedField]:
    """Yield each field of a serialized message and of its nested messages, without copying or parsing a payload.

    Args:
        content: The serialized message.
        message_descriptor: The `DESCRIPTOR` of its type.

    Raises:
        DecodeError: `content` is not a protobuf message.
    """
    pending = [(message_descriptor, 0, len(content))]
    while pending:
        message_descriptor, offset, end = pending.pop()
        while offset < end:
            number, payload_start, payload_bytes = _read_field_header(content, offset)
            header_bytes = payload_start - offset
            offset = payload_start + payload_bytes
            if offset > end:
                raise DecodeError("a field exceeds its message")
            descriptor = message_descriptor.fields_by_number.get(number)
            if payload_bytes and descriptor is not None and descriptor.message_type is not None:
                pending.append((descriptor.message_type, payload_start, offset))
                payload_bytes = 0
            yield EncodedField(descriptor, header_bytes, payload_bytes)


def _read_field_header(content: bytes | memoryview, offset: int) -> tuple[int, int, int]:
    """Return the field number, the offset after the header, and the size of the payload that starts there."""
    tag, offset = read_varint(content, offset)
    number, wire_type = divmod(tag, 8)
    if tag > _MAX_TAG:
        raise DecodeError(f"tag {tag} exceeds 32 bits")
    if wire_type == _LENGTH_DELIMITED:
        payload_bytes, offset = read_varint(content, offset)
        return number, offset, payload_bytes
    if wire_type == _VARINT:
        _, offset = read_varint(content, offset)
        return number, offset, 0
    if wire_type in _FIXED_SIZE_BY_WIRE_TYPE:
        return number, offset + _FIXED_SIZE_BY_WIRE_TYPE[wire_type], 0
    raise DecodeError(f"wire type {wire_type} is not supported")


def read_varint(content: bytes | memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it. Raise DecodeError if it does not end within 10 bytes."""
    if offset < len(content) and content[offset] < 0x80:
        return content[offset], offset + 1
    value = 0
    for index, byte in enumerate(content[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError("a varint is not terminated")
