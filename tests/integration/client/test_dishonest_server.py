"""A real server whose responses are replaced by invalid ones."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

import salt_client
from salt_common.codecs.base import Codec
from salt_common.errors import SaltError
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.endpoints.servicer import TailServicer


def create_tensor(*shape, value=0.0):
    return pb.Tensor(
        shape=shape, codec=tensors.write_codec(Codec()), payload=np.full(shape, value, np.float32).tobytes()
    )


@pytest.mark.parametrize(
    ("method", "response", "reason"),
    [
        ("Forward", pb.ForwardResponse(logits=create_tensor(2, 9)), "wrong shape"),
        ("Forward", pb.ForwardResponse(logits=create_tensor(1, 10)), "wrong shape"),
        ("Forward", pb.ForwardResponse(logits=pb.Tensor(shape=[2**31, 10])), "wrong shape or size"),
        ("Forward", pb.ForwardResponse(logits=create_tensor(2, 10, value=np.inf)), "not finite"),
        ("Backward", pb.BackwardResponse(gradient=create_tensor(2, 32, 8, 8, value=np.nan)), "not finite"),
        ("Backward", pb.BackwardResponse(), "wrong shape"),
        ("FetchHead", pb.FetchHeadResponse(onnx=b"another file"), "not the one that it described"),
        ("Describe", pb.DescribeResponse(protocol_version=2), "Upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_response_is_rejected(served_model, monkeypatch, tmp_path, method, response, reason):
    monkeypatch.setenv("SALT_CACHE", str(tmp_path))
    monkeypatch.setattr(TailServicer, method, lambda *_: asyncio.sleep(0, response))
    with (
        Server(served_model, ServerConfig("127.0.0.1:0")) as server,
        pytest.raises(SaltError, match=reason),
        salt_client.connect(str(server.address)) as model,
    ):
        model.tail(model.head(torch.zeros(2, 3, 16, 16)).requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    "change",
    [{"head_sha256": "../" * 21 + "a"}, {"feature_shape": (2**20, 2**20)}, {"feature_norm": np.nan}, {"max_batch": 0}],
)
def test_description_outside_the_limits_is_refused(served_model, change):
    with pytest.raises(SaltError, match="limits"):
        replace(served_model.description, **change)
