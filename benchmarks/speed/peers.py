"""PyTorch RPC and hivemind, each serving the same frozen tail. Run as a module, this is their server."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed import rpc

from benchmarks.network import CLIENT_IP, INTERFACE, SERVER_IP
from benchmarks.speed.hivemind_compatibility import patch_hivemind
from salt_server.models.loading import load_model
from salt_server.partitioning.partition import partition_model

Tail = Callable[[torch.Tensor], torch.Tensor]

_HIVEMIND_COMPRESSION_TYPES = {
    "hivemind fp32": "NONE",
    "hivemind fp16": "FLOAT16",
    "hivemind uniform 8-bit": "UNIFORM_8BIT",
    "hivemind quantile 8-bit": "QUANTILE_8BIT",
    "hivemind blockwise 8-bit": "BLOCKWISE_8BIT",
}
PEERS = ("PyTorch RPC", *_HIVEMIND_COMPRESSION_TYPES)
_EXPERT = "tail.0"
_NO_DISCOVERY = {"nat_port_map": False, "auto_nat": False, "use_relay": False}
_served: dict[str, nn.Module] = {}


def load_unoptimized_tail(model: str, split: str) -> tuple[nn.Module, tuple[int, ...]]:
    """Return the tail without SALT's graph passes, as any framework would get it, and its input shape."""
    partition = partition_model(load_model(model), split)
    return partition.tail.to(memory_format=torch.channels_last), partition.split_point.feature_shape


@contextmanager
def connect_to_peer(peer: str, address: str) -> Iterator[Tail]:
    """Yield the peer's remote tail. hivemind forks, so call this before any use of gRPC."""
    if peer == "PyTorch RPC":
        _join_rpc_group("client", rank=1)
        yield lambda features: rpc.rpc_sync("server", run_served_tail, (features,))
        rpc.shutdown()
        return
    patch_hivemind()
    from hivemind.dht import DHT
    from hivemind.moe.client.expert import create_remote_experts
    from hivemind.moe.expert_uid import ExpertInfo
    from hivemind.p2p import PeerID

    dht = DHT([address], start=True, host_maddrs=[f"/ip4/{CLIENT_IP}/tcp/0"], **_NO_DISCOVERY)
    server = PeerID.from_base58(address.rpartition("/")[2])
    yield create_remote_experts([ExpertInfo(_EXPERT, server)], dht)[0]
    dht.shutdown()
    asyncio.set_event_loop(asyncio.new_event_loop())  # hivemind's finalizers call get_event_loop() at exit


def run_served_tail(features: torch.Tensor) -> torch.Tensor:
    """Return the logits. PyTorch RPC calls this on the server."""
    return _served["tail"](features)


def serve_tail(peer: str, model: str, split: str) -> None:
    """Serve the tail with `peer`. When it is ready, print a line that ends in its address."""
    tail, shape = load_unoptimized_tail(model, split)
    if peer == "PyTorch RPC":
        _served["tail"] = tail
        print(f"ready on {SERVER_IP}", flush=True)
        _join_rpc_group("server", rank=0)
        rpc.shutdown()
        return
    patch_hivemind()
    from hivemind.dht import DHT
    from hivemind.moe.server import ModuleBackend, Server
    from hivemind.proto.runtime_pb2 import CompressionType
    from hivemind.utils.tensor_descr import BatchTensorDescriptor

    compression = CompressionType.Value(_HIVEMIND_COMPRESSION_TYPES[peer])
    schema = BatchTensorDescriptor(*shape, compression=compression)
    backend = ModuleBackend(_EXPERT, tail, args_schema=(schema,), max_batch_size=1024, min_batch_size=1)
    dht = DHT(start=True, host_maddrs=[f"/ip4/{SERVER_IP}/tcp/0"], **_NO_DISCOVERY)
    server = Server(dht, {_EXPERT: backend}, num_connection_handlers=1, device="cpu", start=True)
    print(f"ready on {dht.get_visible_maddrs()[0]}", flush=True)
    server.join()


def _join_rpc_group(name: str, rank: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, TP_SOCKET_IFNAME=INTERFACE)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://{SERVER_IP}:29500", rpc_timeout=600, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


if __name__ == "__main__":
    from benchmarks.speed import peers

    peers.serve_tail(*sys.argv[1:])
