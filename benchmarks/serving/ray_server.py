"""Serves the backend with Ray Serve. The argument is a PeerConfig as JSON.

Devices connect to the replicas' own ports (direct ingress), so Ray pays for no proxy or load balancer.
"""

import asyncio
import os
import secrets
import socket
import sys
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from benchmarks.serving.settings import DEVICE_COUNTS, LOOPBACK, PeerConfig, parse_query

_ENVIRONMENT = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_HTTP_KEEP_ALIVE_TIMEOUT_S": "3600",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # the replicas share the GPU, as SALT's workers do
    "RAY_agent_register_timeout_ms": "120000",  # all servers start at the same time
    "RAY_worker_niceness": "0",  # the default is 15, and the other servers run at 0
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the node's address is loopback, with no route lookup
}


def _bind_replica_to_loopback() -> None:
    """A replica's internal gRPC server binds all interfaces, and has no setting for it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", LOOPBACK))


def _create_application(config: PeerConfig) -> Any:
    from ray import serve

    @serve.deployment(
        num_replicas=config.settings.peer_worker_count,
        max_ongoing_requests=2 * max(DEVICE_COUNTS),
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    class BackendDeployment:
        def __init__(self) -> None:
            from benchmarks.serving.backend import Backend

            _bind_replica_to_loopback()
            self._backend = Backend(config)
            self._query = b""

        async def __call__(self, request: Request) -> Response:
            query = request.scope["query_string"]
            if query != self._query:
                self._query = query
                self._kind, batching = parse_query(query)
                self.process_batch.set_max_batch_size(batching.max_batch_size)
                self.process_batch.set_batch_wait_timeout_s(batching.timeout_seconds)
            return Response(await self.process_batch(await request.body()))

        # On a GPU, one batch is decoded while another is computed.
        @serve.batch(max_concurrent_batches=1 if config.settings.device == "cpu" else 2)
        async def process_batch(self, bodies: list[bytes]) -> list[bytes]:
            return await asyncio.to_thread(self._backend.process_batch, self._kind, bodies)

    return BackendDeployment.bind()


def main() -> None:
    config = PeerConfig.from_json(sys.argv[1])
    os.environ.update(_ENVIRONMENT)  # Ray reads these at import
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # or Ray writes a token to the home directory
    import ray
    from ray import serve
    from ray._private.node import Node

    # The dashboard's process queries cloud metadata addresses even with the dashboard and usage statistics off.
    Node.start_api_server = lambda *_, **__: None
    ray.init(
        address="local",
        num_cpus=config.settings.peer_worker_count + 2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address=LOOPBACK,
        _temp_dir=config.temporary_directory,
    )
    with socket.create_server((LOOPBACK, 0)) as listener:
        proxy_port = listener.getsockname()[1]
    serve.start(http_options={"host": LOOPBACK, "port": proxy_port})
    sys.stdin.readline()  # see ServerProcess.allow_model_loading
    serve.run(_create_application(config))
    ports: list[int] = []
    while len(ports) != config.settings.peer_worker_count or proxy_port in ports:
        time.sleep(0.1)
        groups = serve.context._get_global_client().get_serve_details()["target_groups"]
        ports = [target["port"] for group in groups if group["protocol"] == "HTTP" for target in group["targets"]]
    print("ready on", *(f"{LOOPBACK}:{port}" for port in ports), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
