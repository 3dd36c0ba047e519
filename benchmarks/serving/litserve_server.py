"""Serves the backend with LitServe. The argument is a PeerConfig as JSON."""

import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Annotated

import litserve
from fastapi import Depends, Request, Response
from litserve.transport.zmq_queue import Broker
from litserve.transport.zmq_transport import ZMQTransport

from benchmarks.serving.settings import LOOPBACK, PeerConfig, parse_query


async def _read_request(request: Request) -> tuple[bytes, bytes]:
    """LitServe would otherwise parse the body as JSON or as a form."""
    return request.scope["query_string"], await request.body()


class BackendApi(litserve.LitAPI):
    def __init__(self, config: PeerConfig) -> None:
        super().__init__(max_batch_size=2, batch_timeout=0.001)  # above 1, which selects the batched loop
        self._config = config

    def setup(self, device: str) -> None:
        from benchmarks.serving.backend import Backend  # the API servers need no torch

        self._backend = Backend(self._config)
        Path(self._config.temporary_directory, f"litserve-{os.getpid()}.ready").touch()

    def decode_request(self, request: Annotated[tuple, Depends(_read_request)]) -> tuple[bytes, bytes]:
        return request

    def predict(self, requests: list[tuple[bytes, bytes]]) -> list[bytes]:
        kind, batching = parse_query(requests[0][0])
        self.max_batch_size = batching.max_batch_size
        self.batch_timeout = batching.timeout_seconds
        return self._backend.process_batch(kind, [body for _, body in requests])

    def encode_response(self, output: bytes) -> Response:
        return Response(output)


def _create_fast_transport(_: object) -> ZMQTransport:
    """In LitServe 0.2.19, fast_queue=True does not select ZeroMQ, and the factory swaps the broker's addresses."""
    broker = Broker()
    broker.frontend_address = f"ipc://{tempfile.gettempdir()}/frontend"
    broker.backend_address = f"ipc://{tempfile.gettempdir()}/backend"
    broker.start()
    return ZMQTransport(backend_address=broker.backend_address, frontend_address=broker.frontend_address)


def _report_readiness(config: PeerConfig, port: int) -> None:
    """LitServe starts to listen once any one worker is ready, so this waits for all of them."""
    while True:
        time.sleep(0.1)
        if len(list(Path(config.temporary_directory).glob("litserve-*.ready"))) == config.settings.peer_worker_count:
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, port)) == 0:
                    print(f"ready on {LOOPBACK}:{port}", flush=True)
                    return


def main() -> None:
    config = PeerConfig.from_json(sys.argv[1])
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    server = litserve.LitServer(
        BackendApi(config),
        accelerator="cpu",  # only names the argument of setup: the backend selects the device
        workers_per_device=config.settings.peer_worker_count,
        timeout=False,
        fast_queue=True,
    )
    litserve.server.create_transport_from_config = _create_fast_transport
    server.app.user_middleware.clear()  # gzip, which compressed payloads do not need
    threading.Thread(target=_report_readiness, args=(config, port), daemon=True).start()
    server.run(
        host=LOOPBACK,
        port=port,
        num_api_servers=config.settings.api_server_count,
        log_level="warning",
        generate_client_file=False,
        access_log=False,
        timeout_keep_alive=3600,
    )


if __name__ == "__main__":
    main()
