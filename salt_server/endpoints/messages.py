"""Parses requests within a bounded amount of memory."""

from typing import Any

import grpc
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from salt_common.errors import InputError, LimitError
from salt_common.utils.wire_format import iterate_fields
from salt_server.limits import MAX_METADATA_BYTES


def parse_request(request_type: Any, content: Any) -> Any:
    """Parse `content`, which is bytes or gRPC's EOF, as a message of `request_type`.

    Raises:
        InputError: `content` is EOF or malformed.
        LimitError: More than MAX_METADATA_BYTES of `content` are outside its bytes fields.
    """
    if content is grpc.aio.EOF:
        raise InputError(f"The call has no message, or one over the size limit. Send a {request_type.__name__}.")
    try:
        if len(content) > MAX_METADATA_BYTES:
            _check_metadata_size(content, request_type.DESCRIPTOR)
        return request_type.FromString(content)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The message is malformed. Send a {request_type.__name__}.") from error


def _check_metadata_size(content: bytes, message_descriptor: Any) -> None:
    """Limit the size of all but the bytes fields, because parsing expands repeated fields by tens of times."""
    metadata_bytes = 0
    for field in iterate_fields(content, message_descriptor):
        metadata_bytes += field.header_bytes
        if field.descriptor is not None and field.descriptor.type != FieldDescriptor.TYPE_BYTES:
            metadata_bytes += field.payload_bytes
        if metadata_bytes > MAX_METADATA_BYTES:
            raise LimitError(
                f"The message has over {MAX_METADATA_BYTES:,} bytes outside its payloads. Send fewer repeated fields."
            )
