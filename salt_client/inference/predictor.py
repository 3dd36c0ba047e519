"""Classifies images through the head, an adapter, the remote tail and the readout."""

import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.artifacts.serialization import load_adapter
from salt_client.inference.circuit_breaker import CircuitBreaker
from salt_client.inference.connection import PredictorConnection, ServerResponse
from salt_client.inference.device_functions import load_adapter_function, load_head_function
from salt_client.inference.encryption import ModelFactory, select_encryption
from salt_client.inference.file_inputs import read_file_inputs
from salt_client.inference.prediction import FALLBACK_DEADLINE_SECONDS, Outcome, Prediction, RankedClass
from salt_client.inference.split_model import SplitModel, connect
from salt_client.inference.stream import MAX_CONCURRENCY, Key, PredictionStream, StreamInput
from salt_client.remote.classifier import classify_logits, classify_on_device
from salt_client.remote.readout import Readout, SubsetReadout
from salt_client.remote.tail_client import TailClient
from salt_common.data.class_names import require_names
from salt_common.data.image_files import ImageSource
from salt_common.data.synthetic import create_synthetic_images
from salt_common.errors import InputError, SaltError
from salt_common.utils.typing import Floats

_MAX_DEADLINE_SECONDS = 600.0


class Predictor:
    """Classifies images, with the defenses of both the adapter and the connection's channel.

    It imports torch only for an adapter that has not been exported. It is a context manager that calls `close`.

    Args:
        model: The connected model. Or HOST:PORT, or a function that calls `connect`: the predictor then owns the
            connection, and with `fallback` it can start while the server is down.
        adapter: The adapter and readout to apply, or their directory. With None, predictions are of the served model's
            classes.
        allow_clean_features: Whether to send undefended features with no adapter, even though this device has used a
            defense with the server.
        top_k: How many classes `Prediction.top_k` lists, if there are that many.
        fallback: Whether the adapter's device classifier answers when the server fails or misses the deadline.
        deadline: With `fallback`, the seconds from opening an image until the device answers. The default is 0.5.
        concurrency: The most predictions of a batch or a stream in flight. The default is 12, or 1 with datagrams. If
            it is given as 1, each input is read on the caller's thread, after the previous result has been consumed.
        device: Where the adapter and its stored head run. The default is that of `model`, if it is connected.
        encrypted: Whether to send the features encrypted with CKKS. It needs an affine tail, and TenSEAL.
        second_server: Another server of the same model, in any form that `model` takes. Each server then gets one
            secret share of the features. It needs an affine tail, and servers that do not collude.

    Attributes:
        deadline: As above, or None without `fallback`.

    Raises:
        InputError: An argument is invalid, clean features are not allowed, the channel's noise is negligible, the head
            given to `connect` is not the adapter's, `fallback` has no device classifier, or the tail is not affine
            and the features are to be encrypted or shared.
        ModelMismatchError: The server's model is not the adapter's, or not that of `second_server`.
        SameServerError: `second_server` is the first server.
        AccessError: Either end rejects the other's credentials.
    """

    def __init__(
        self,
        model: SplitModel | str | ModelFactory,
        adapter: SavedAdapter | str | Path | None = None,
        *,
        allow_clean_features: bool = False,
        top_k: int = 1,
        fallback: bool = False,
        deadline: float | None = None,
        concurrency: int | None = None,
        device: str | None = None,
        encrypted: bool = False,
        second_server: SplitModel | str | ModelFactory | None = None,
    ) -> None:
        if isinstance(adapter, str | os.PathLike):
            adapter = load_adapter(adapter)
        _validate_counts(top_k, concurrency)
        self.deadline = _resolve_deadline(adapter, fallback, deadline)
        self._top_k = top_k
        self._concurrency = concurrency
        self._adapter = adapter
        self._breaker = CircuitBreaker(self._probe_server, self.deadline) if self.deadline else None
        model = _resolve_model(model, device, fallback)
        second_model = None if second_server is None else _resolve_model(second_server, device, fallback)
        self._encryption = select_encryption(encrypted, second_model)
        self._connection = PredictorConnection(model, adapter, allow_clean_features, self._encryption)
        self.transform = adapter.transform if adapter else None
        self.device_model = adapter.device_model if adapter else None
        with ExitStack() as close_on_failure:
            close_on_failure.callback(self.close)
            self._load_device_side(model if fallback else self._connection.open_session().model, device)
            if self._breaker:
                self._start_fallback(self._breaker)
            close_on_failure.pop_all()

    @cached_property
    def tail_client(self) -> TailClient:
        """The client with every defense of the adapter and of the connection. It does not encrypt."""
        if self._encryption:
            raise InputError("tail_client sends features unencrypted. Use a Predictor without encryption for it.")
        return self._connection.open_session().tail_client

    @property
    def concurrency(self) -> int:
        """The most predictions of a batch or a stream in flight."""
        session = self._connection.session
        return self._concurrency or (session.backend.prediction_concurrency if session else 1)

    @property
    def is_randomized(self) -> bool:
        """Whether the features get noise. Until there is a connection, only the adapter's defenses are known."""
        session = self._connection.session
        settings = session.tail_client if session else self._adapter
        return settings is not None and settings.channel.is_randomized

    def __call__(self, image: ImageSource) -> Prediction:
        """Classify one image, which is a path, a PIL image or a uint8 array.

        Raises:
            InputError: The image is unreadable.
            LostError: Too many of its datagrams were lost, and there is no fallback. The next call may succeed.
        """
        start_time = time.perf_counter()
        return self.predict_pixels(self.preprocessing.resize_and_crop(image), start_time)

    def predict_batch(self, images: Iterable[ImageSource]) -> list[Prediction]:
        """Return a prediction for each of `images`, such as a list or an array of batch × height × width × RGB.

        Raises:
            InputError, LostError: As for one image. `predict_stream` continues instead.
        """
        return list(_raise_errors(self.predict_stream(images)))

    def predict_stream(
        self, images: Iterable[ImageSource], *, is_video: bool = False
    ) -> Generator[Outcome, None, None]:
        """Yield, in order, each image's prediction, or its error if it is unreadable or its datagrams were lost.

        Another thread reads up to `concurrency` images ahead and copies them, so `images` may block, be endless, and
        reuse one buffer.

        Args:
            images: The images.
            is_video: Whether they are frames. Under noise, a frame that is nearly identical to a recently sent one then
                reuses its prediction, with a `bytes_up` of 0. Each such frame would get independent noise, which the
                server could average away.
        """
        _check_iterable("images", images)
        return (outcome for _, outcome in self._predict_inputs(StreamInput(None, image, is_video) for image in images))

    def predict_frames(self, frames: Iterable[ImageSource]) -> Iterator[Prediction]:
        """Yield a prediction for each frame of a video, as `predict_stream` does with `is_video`, but raise errors."""
        return _raise_errors(self.predict_stream(frames, is_video=True))

    def predict_files(self, paths: Iterable[str | Path]) -> Iterator[tuple[Path, Outcome]]:
        """Classify each image or video file in `paths`, and each one below a directory in `paths`.

        Returns:
            Each path in order, with its prediction, or with the error if it is unreadable or its datagrams were lost.
            A video's path is repeated for each frame, with a prediction or a `FrameError`.
        """
        _check_iterable("paths", paths)
        outcomes = self._predict_inputs(read_file_inputs(paths))
        return ((location.path, location.annotate_outcome(outcome)) for location, outcome in outcomes)

    def predict_pixels(self, pixels: NDArray[np.uint8], start_time: float) -> Prediction:
        """Classify an image of the model's input size, which was opened at `start_time`, a `time.perf_counter()`."""
        head_features = self.compute_head_features(pixels[None])
        statistics = self.device_model.statistics(head_features) if self.device_model else None
        request_logits = partial(self._request_logits, head_features)
        response = self._breaker.call_server(request_logits, start_time) if self._breaker else request_logits()
        if response:
            detector = self._adapter.detector if self._adapter else None
            classification = classify_logits(self.readout, detector, response.logits, self.device_model, statistics)
            class_indices: Sequence[int] = range(len(self.readout.classes))
        else:
            assert self.device_model is not None and statistics is not None
            classification = classify_on_device(self.device_model, statistics)
            class_indices = self._device_class_indices
        probabilities = classification.probabilities[0]
        top_k = tuple(
            RankedClass(self.readout.classes[class_indices[index]], class_indices[index], float(probabilities[index]))
            for index in np.argsort(-probabilities, kind="stable")[: self._top_k]
        )
        return Prediction(
            **vars(top_k[0]),
            milliseconds=1e3 * (time.perf_counter() - start_time),
            bytes_up=response.bytes_up if response else 0,
            arrived=response.arrived if response else 0.0,
            unknown=bool(classification.is_unknown[0]),
            top_k=top_k,
            source="server" if response else "device",
        )

    def compute_head_features(self, pixels: NDArray[np.uint8]) -> Floats:
        """Return the head's output for a batch of images of the model's input size."""
        return self.head(self.preprocessing.normalize(pixels))

    def compute_features(self, pixels: NDArray[np.uint8]) -> Floats:
        """Return the adapter's output for a batch of images of the model's input size, before any defense."""
        return self.adapt(self.compute_head_features(pixels))

    def close(self) -> None:
        """Stop probing the server, and close the connection unless it was passed as a connected model."""
        if self._breaker:
            self._breaker.close()
        self._connection.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load_device_side(self, model: SplitModel | ModelFactory, device: str | None) -> None:
        """Load the preprocessing, the head, the adapter and the readout. With an adapter, the server is not called."""
        connected_model = model if isinstance(model, SplitModel) else None
        device = device or (connected_model.device if connected_model else None)
        if self._adapter:
            self.preprocessing = self._adapter.preprocessing
            self.head = load_head_function(self._adapter, connected_model, device)
            self.readout: Readout = self._adapter.readout
        else:
            assert connected_model is not None
            self.preprocessing = connected_model.description.preprocessing
            self.head = connected_model.head_function
            self.readout = SubsetReadout.identity(connected_model.classes)
        self.adapt = load_adapter_function(self._adapter, device)

    def _start_fallback(self, breaker: CircuitBreaker) -> None:
        assert self.device_model is not None
        # The paper's recipe predicts among all of the model's classes, and the device among those of the data set.
        self._device_class_indices = require_names(
            self.device_model.readout.classes, self.readout.classes, "The readout"
        )
        self._probe_features = self.compute_features(create_synthetic_images(1, self.preprocessing.input_size[1:]))
        breaker.warm_up()

    def _predict_inputs(self, inputs: Iterable[StreamInput[Key]]) -> Iterator[tuple[Key, Outcome]]:
        return PredictionStream(self).predict_inputs(inputs, read_ahead=self._concurrency != 1)

    def _request_logits(self, head_features: Floats) -> ServerResponse:
        return self._connection.request_logits(self.adapt(head_features))

    def _probe_server(self) -> None:
        """Send a synthetic image's features, with the same defenses and codec as any other's."""
        self._connection.open_session()
        self._connection.request_logits(self._probe_features)


def _resolve_model(
    model: SplitModel | str | ModelFactory, device: str | None, fallback: bool
) -> SplitModel | ModelFactory:
    """Replace an address by a function that connects to it. The fallback's probes replace the retries."""
    if not isinstance(model, str):
        return model
    connect_model = partial(connect, model, device=device)
    return partial(connect_model, retry_timeout=0) if fallback else connect_model


def _validate_counts(top_k: int, concurrency: int | None) -> None:
    if not isinstance(top_k, int | np.integer) or top_k < 1:
        raise InputError(f"top_k must be an integer of at least 1, got {top_k!r}.")
    if concurrency is not None and concurrency not in range(1, MAX_CONCURRENCY + 1):
        raise InputError(f"concurrency must be an integer in [1, {MAX_CONCURRENCY}], got {concurrency!r}.")


def _resolve_deadline(adapter: SavedAdapter | None, fallback: bool, deadline: float | None) -> float | None:
    """Check the fallback's settings, and return its deadline, or None if there is no fallback."""
    if not fallback:
        if deadline is not None:
            raise InputError("deadline applies only to the fallback. Pass fallback=True, or omit deadline.")
        return None
    if adapter is None:
        raise InputError("--fallback needs an adapter's device classifier. Run train, and give --adapter.")
    if adapter.device_model is None:
        raise InputError(
            f"{adapter.name} has no device classifier, which --fallback needs.\n"
            "Train it again with this release, or omit --fallback."
        )
    if deadline is None:
        return FALLBACK_DEADLINE_SECONDS
    if not 0 < deadline <= _MAX_DEADLINE_SECONDS:  # the flag is in milliseconds, and the keyword in seconds
        raise InputError(f"deadline must be in (0, {1e3 * _MAX_DEADLINE_SECONDS:g}] ms, got {1e3 * deadline:g} ms.")
    return deadline


def _check_iterable(name: str, value: object) -> None:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"{name} is a single {type(value).__name__}. Give a list, or another iterable.")
    if isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[2] == 3:
        raise InputError(f"{name} has the shape {value.shape} of a single RGB image. Give a list of images.")


def _raise_errors(outcomes: Generator[Outcome, None, None]) -> Iterator[Prediction]:
    with closing(outcomes):  # otherwise the traceback would keep the reading thread alive
        for outcome in outcomes:
            if isinstance(outcome, SaltError):
                raise outcome
            yield outcome
