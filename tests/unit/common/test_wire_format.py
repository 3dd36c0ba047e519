"""Measuring a serialized protobuf message without parsing it."""

import onnx
import pytest
from google.protobuf.message import DecodeError

from salt_common.utils.wire_format import iterate_fields


def test_fields_of_nested_messages_account_for_every_byte():
    model = onnx.ModelProto(ir_version=300, producer_name="salt")
    model.graph.initializer.add(raw_data=bytes(200))
    model.graph.node.add().attribute.add(f=1.0)
    content = model.SerializeToString() + b"\xfa\x07\x02ab"  # field 127, which the schema lacks
    fields = list(iterate_fields(content, onnx.ModelProto.DESCRIPTOR))
    assert sum(field.header_bytes + field.payload_bytes for field in fields) == len(content)
    payloads = {getattr(field.descriptor, "name", None): field.payload_bytes for field in fields if field.payload_bytes}
    assert payloads == {"producer_name": 4, "raw_data": 200, None: 2}


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\x08\x80", id="unterminated_varint"),
        pytest.param(b"\x12\x05ab", id="truncated_payload"),
        pytest.param(b"\x3a\x02\x12\x02\x08\x01", id="field_exceeds_nested_message"),
        pytest.param(b"\x0b", id="group"),
        pytest.param(b"\x82\x80\x80\x80\x80\x01\x00", id="oversized_tag"),
    ],
)
def test_malformed_message_raises_decode_error(content):
    with pytest.raises(DecodeError):
        list(iterate_fields(content, onnx.ModelProto.DESCRIPTOR))
