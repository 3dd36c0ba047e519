"""The connection of a `Predictor`, which can be opened after the predictor has started."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.inference.encryption import Encryption, ModelFactory, open_model
from salt_client.inference.split_model import SplitModel
from salt_client.remote.backend import CallOptions, TailBackend
from salt_client.remote.private_servers import record_private_server, reject_clean_features
from salt_client.remote.tail_client import TailClient
from salt_common.errors import InputError, UnreachableError
from salt_common.utils.typing import Floats


@dataclass(frozen=True)
class ServerResponse:
    """The `logits` of one image. `bytes_up` and `arrived` are as in `Prediction`."""

    logits: Floats
    bytes_up: int
    arrived: float


@dataclass(frozen=True)
class Session:
    """The `model` at the adapter's split, the `tail_client` with all defenses, and the `backend` that sends for it."""

    model: SplitModel
    tail_client: TailClient
    backend: TailBackend


class PredictorConnection:
    """Sends features to the adapter's model, with the defenses of the adapter and the channel. It is thread-safe.

    Args:
        model: A connected model, or a function that connects. `close` closes only that function's result.
        adapter: The adapter, or None for the model as served.
        allow_clean_features: See `Predictor`.
        encryption: The mode that hides the features from the server, or None to send them.

    Attributes:
        session: None until `open_session` has succeeded.
    """

    def __init__(
        self,
        model: SplitModel | ModelFactory,
        adapter: SavedAdapter | None,
        allow_clean_features: bool,
        encryption: Encryption | None,
    ) -> None:
        self.session: Session | None = None
        self._model = model
        self._adapter = adapter
        self._allow_clean_features = allow_clean_features
        self._encryption = encryption
        self._exit_stack = ExitStack()
        self._is_closed = False
        self._lock = threading.Lock()

    def open_session(self) -> Session:
        """Return the session, after connecting and checking the server's model if there is none yet."""
        with self._lock:
            if self.session is None:
                with ExitStack() as close_on_failure:
                    self.session = self._create_session(open_model(self._model, close_on_failure), close_on_failure)
                    self._exit_stack.push(close_on_failure.pop_all())
                if self._is_closed:  # `close` does not wait for a stalled server
                    self.close()
            return self.session

    def request_logits(self, features: Floats) -> ServerResponse:
        """Send one image's adapted features. Raise UnreachableError if there is no session."""
        if self.session is None:
            raise UnreachableError("There is no connection to the server yet.")
        backend = self.session.backend
        options = CallOptions()
        logits, handle = backend.forward(features, options)
        return ServerResponse(logits, options.metrics.bytes_up, backend.get_received_fraction(handle))

    def close(self) -> None:
        """Close the models that this object has connected."""
        self._is_closed = True
        self._exit_stack.close()

    def _create_session(self, model: SplitModel, exit_stack: ExitStack) -> Session:
        adapter = self._adapter
        if adapter:
            model = model.select_for_adapter(adapter)
        elif model.description.returns_embedding:
            raise InputError(
                f"{model.description.model} returns an embedding, and has no classes. Run train, and give --adapter."
            )
        tail_client = model.create_prediction_client(adapter)
        if adapter and adapter.channel.is_defended:  # it may have been trained on another device
            record_private_server(tail_client.transport.address)
        if self._encryption:
            return Session(model, tail_client, self._encryption.open_backend(model, tail_client, exit_stack))
        if adapter is None and not self._allow_clean_features:
            reject_clean_features(tail_client)
        return Session(model, tail_client, model.select_prediction_backend(tail_client))
