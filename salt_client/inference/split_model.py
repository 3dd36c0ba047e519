"""The entry point of the Python API: a closed model whose head runs locally and whose tail runs on a server."""

import logging
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.channel import Channel
from salt_client.defenses.base import FeatureScale
from salt_client.defenses.gradient_verification import GradientVerifier
from salt_client.inference.compatibility import check_adapter_model, check_adapter_portability
from salt_client.remote.backend import TailBackend
from salt_client.remote.datagram_client import DatagramTailClient
from salt_client.remote.head import BatchFunction, OnnxHead, download_head, measure_feature_norm
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform_client import attach_transform
from salt_client.transport.credential_store import store_credentials
from salt_client.transport.defaults import DEADLINE_SECONDS, RETRY_TIMEOUT_SECONDS
from salt_client.transport.grpc import GrpcTransport
from salt_common.codecs.base import ACCURATE, Codecs
from salt_common.data.class_names import substitute_aliases
from salt_common.data.image_files import ImageSource
from salt_common.errors import InputError, ModelMismatchError, PermissionDeniedError, UnreachableError
from salt_common.limits import MAX_DEADLINE_SECONDS
from salt_common.protocol.address import Address
from salt_common.protocol.credentials import Credentials
from salt_common.protocol.model_info import ModelInfo, format_versions

if TYPE_CHECKING:
    import torch

    from salt_client.nn.remote_tail import HeadModule, RemoteTail
    from salt_client.transport.quic import QuicTransport

log = logging.getLogger(__name__)


class SplitModel:
    """A connected model, as `connect` returns it. It is a context manager that closes the connection.

    torch is imported only when `head`, `tail` or `preprocess` is first used.

    Args:
        tail_client: The connection, with the channel and the codecs that were requested for it.
        head: A callable that replaces the server's head.
        device: Where the head and the adapter run. None selects CUDA if it is available.

    Attributes:
        description: What the server announces about its model.
        classes: The model's class names, in the order of its logits.
        feature_shape: The shape of one sample's features at the split.
        quic_transport: The datagram connection of `Predictor`, or None if it uses gRPC.
    """

    def __init__(
        self,
        tail_client: TailClient,
        head: "Callable[[torch.Tensor], torch.Tensor] | None" = None,
        device: str | None = None,
    ) -> None:
        self.tail_client = tail_client
        self.custom_head = head
        self.device = device
        self.description: ModelInfo = tail_client.model_info
        self.classes: tuple[str, ...] = self.description.classes
        self.feature_shape: tuple[int, ...] = self.description.feature_shape
        self.quic_transport: QuicTransport | None = None

    @cached_property
    def head(self) -> "HeadModule":
        """The frozen head, as a torch module from preprocessed images to features."""
        from salt_client.nn.remote_tail import HeadModule

        return HeadModule(self.head_function)

    @cached_property
    def tail(self) -> "RemoteTail":
        """The server's tail, as a differentiable torch module from features to logits. The channel applies to it."""
        from salt_client.nn.remote_tail import RemoteTail

        return RemoteTail(self.create_prediction_client())

    @cached_property
    def head_function(self) -> BatchFunction:
        """The head, on NumPy arrays."""
        if self.custom_head is None:
            return OnnxHead(download_head(self.tail_client.transport), self.description, self.device)
        from salt_client.nn.remote_tail import as_batch_function
        from salt_common.nn.devices import select_device

        return as_batch_function(self.custom_head, select_device(self.device))

    def preprocess(self, images: Iterable[ImageSource]) -> "torch.Tensor":
        """Return paths, PIL images or uint8 arrays as one normalized batch for `head`.

        Raises:
            InputError: `images` is empty or is a single image, or an image is unreadable.
        """
        import torch

        if isinstance(images, str) or not isinstance(images, Iterable):
            raise InputError(f"images is a single {type(images).__name__}. Give a list of images.")
        preprocessing = self.description.preprocessing
        pixels = [preprocessing.resize_and_crop(image) for image in images]
        if not pixels:
            raise InputError("images is empty. Give a list of at least one image.")
        return torch.from_numpy(preprocessing.normalize(np.stack(pixels)))

    def create_prediction_client(self, adapter: SavedAdapter | None = None) -> TailClient:
        """Return a client with every defense of this connection and of `adapter`. The stronger setting applies.

        Args:
            adapter: The adapter to predict with. Its transform, codec, nonce and clip norm apply.

        Raises:
            InputError: The requested noise is negligible, or two settings of a custom defense conflict.
            ServerError: The server's `feature_norm` would make R3eLU's noise negligible.
        """
        tail_client = self.tail_client
        if adapter:
            tail_client = replace(
                tail_client,
                channel=adapter.channel.merge(tail_client.channel),
                codecs=replace(tail_client.codecs, prediction=adapter.codec),
                nonce=adapter.nonce,
                max_norm=adapter.model.feature_norm,  # otherwise a server could get new noise by announcing a new norm
            )
            tail_client = attach_transform(tail_client, adapter.transform)
        self._check_defense_strength(tail_client, adapter)
        return tail_client

    def create_training_client(
        self,
        *,
        codecs: Codecs,
        clip: bool,
        rescale: bool,
        check_gradients: bool,
        nonce: str | None = None,
        check_noise: bool = True,
    ) -> TailClient:
        """Return the client of a training run, with every defense of this connection.

        Args:
            codecs: The wire formats.
            clip: Whether to clip the features' norm before adding noise.
            rescale: Whether the receiver compensates for dropped elements.
            check_gradients: Whether to verify gradients even if the connection does not.
            nonce: The nonce of a resumed run. By default, a randomized channel gets a new one.
            check_noise: Whether to compare the noise with the magnitude of the features.

        Raises:
            InputError: The requested noise is negligible.
            ServerError: The server's `feature_norm` would make R3eLU's noise negligible.
        """
        channel = self.tail_client.channel
        if nonce is None:
            nonce = secrets.token_hex(16) if channel.is_randomized else ""
        tail_client = replace(
            self.tail_client,
            channel=replace(channel, cap=clip, rescale=rescale),
            codecs=codecs,
            nonce=nonce,
            verifier=GradientVerifier() if check_gradients or self.tail_client.verifier else None,
        )
        if check_noise:
            self._check_defense_strength(tail_client, None)
        return tail_client

    def select_prediction_backend(self, tail_client: TailClient) -> TailBackend:
        """Return the backend that applies the settings of `tail_client`, over QUIC if this model has datagrams."""
        if self.quic_transport is None:
            return tail_client
        return DatagramTailClient(tail_client, self.quic_transport.select_split(tail_client.transport))

    def select_split(self, name: str) -> "SplitModel":
        """Return this model split at `name`. The result shares its connection and revision, and `train` keeps it.

        Args:
            name: One of `description.available_splits`, or the paper's name for it, such as AfterBlock2.

        Raises:
            InputError: The server does not answer at that split. The message lists the valid names.
        """
        name = self.description.resolve_split_name(name)
        model_info = self.description
        if name != model_info.split:
            model_info = self.tail_client.transport.describe_split(name)
            revision_index = len(self.description.earlier_revisions)
            if revision_index < len(model_info.earlier_revisions):
                model_info = model_info.select_revision(model_info.earlier_revisions[revision_index].fingerprint)
        elif model_info.is_split_explicit:
            return self
        return self._with_model_info(replace(model_info, is_split_explicit=True))

    def select_for_adapter(self, adapter: SavedAdapter) -> "SplitModel":
        """Return the version and split that `adapter` was trained for. The result shares this model's connection.

        Raises:
            ModelMismatchError: The server does not serve them, or the `model` given to `connect` excludes them.
        """
        transport = self.tail_client.transport
        model = self.find_version(adapter.model.fingerprint, adapter.model.split) or self
        check_adapter_model(adapter, model.description, transport.address, transport.requested_model)
        return model.select_split(adapter.model.split)

    def select_for_model_change(self, adapter: SavedAdapter) -> "SplitModel":
        """Return the version that `adapter` would move to, at the adapter's split.

        That is the `model` given to `connect`, or else the default version of the adapter's model if the server has
        that name, or else this model.

        Raises:
            ModelMismatchError: The adapter's head, split or feature shape cannot run against that version.
        """
        transport = self.tail_client.transport
        other_names = {version.name for version in self.description.available_models} - {self.description.model}
        model = self
        if not transport.requested_model and adapter.model.model in other_names:
            model = self._with_model_info(transport.describe_model(adapter.model.model))
        check_adapter_portability(adapter, model.description)
        return model.select_split(adapter.model.split)

    def select_revision(self, fingerprint: str) -> "SplitModel":
        """Return the version, split and revision that have `fingerprint`, on this model's connection.

        A revision has its own class names and preprocessing. If a server without versions has no such fingerprint, the
        result is `self`.

        Raises:
            ModelMismatchError: The server has versions, and none that `connect` allowed has `fingerprint`.
        """
        model = self.find_version(fingerprint)
        if model is None and self.description.version:
            versions = format_versions(self.description.available_models, self.description.model)
            raise ModelMismatchError(
                f"This run began on a version that is no longer served, or that --model excludes. The server has "
                f"{versions}.\nOmit --model, or start again with --overwrite instead of --resume."
            )
        model = model or self
        model_info = model.description.select_revision(fingerprint)
        return model if model_info is model.description else self._with_model_info(model_info)

    def find_version(self, fingerprint: str, split: str = "") -> "SplitModel | None":
        """Return the version and split that have `fingerprint`, or None. Giving `split` saves the server a search."""
        if fingerprint in self.description.fingerprints:
            return self
        transport = self.tail_client.transport
        if self.description.available_models:
            with suppress(ModelMismatchError):
                return self._with_model_info(transport.describe_model(transport.requested_model, fingerprint, split))
        return None

    def adopt_class_names(self, names: Sequence[str]) -> "SplitModel":
        """Return this model with each class renamed to the one of `names` that is its WordNet id or a synonym."""
        classes = substitute_aliases(names, self.classes, self.description.wordnet_ids)
        return self if classes == self.classes else self._with_model_info(replace(self.description, classes=classes))

    def close(self) -> None:
        """Close the connection, and make the calls that are in progress fail."""
        if self.quic_transport:
            self.quic_transport.close()
        self.tail_client.transport.close()

    def __enter__(self) -> "SplitModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _with_model_info(self, model_info: ModelInfo) -> "SplitModel":
        transport = self.tail_client.transport.with_model_info(model_info)
        model = SplitModel(replace(self.tail_client, transport=transport), self.custom_head, self.device)
        model.quic_transport = self.quic_transport
        return model

    def _check_defense_strength(self, tail_client: TailClient, adapter: SavedAdapter | None) -> None:
        """Check the defenses that `adapter` lacks. The others apply with its stored head and clip norm."""
        scale = FeatureScale(
            server=str(tail_client.transport.address),
            shape=self.feature_shape,
            announced_norm=tail_client.clip_norm,
            measure_norm=partial(self._measure_feature_norm, adapter),
        )
        tail_client.channel.check_strength(scale, adapter.channel if adapter else None)

    def _measure_feature_norm(self, adapter: SavedAdapter | None) -> float:
        head = OnnxHead(adapter.head, adapter.model, self.device) if adapter else self.head_function
        return measure_feature_norm(head, self.description)


def connect(
    server: str,
    *,
    model: str | None = None,
    channel: Channel | None = None,
    codecs: Codecs = ACCURATE,
    head: "Callable[[torch.Tensor], torch.Tensor] | None" = None,
    device: str | None = None,
    insecure: bool = False,
    pace: float | None = None,
    retry_timeout: float = RETRY_TIMEOUT_SECONDS,
    check_gradients: bool = False,
    datagram: bool = False,
    deadline: float = DEADLINE_SECONDS,
) -> SplitModel:
    """Connect to a server, with the credentials that `login` stored for it.

    Args:
        server: HOST:PORT.
        model: NAME for a model's default version, or NAME:VERSION. The default is the server's first model. An adapter
            selects its own version among those that this value includes.
        channel: The defenses and the simulated drops that apply to all features. None means neither.
        codecs: The wire formats of `tail`. `ACCURATE` is fp16 in both directions, `EXACT` is fp32, and `COMPACT` is
            what `train` uses.
        head: A callable that replaces the server's head. `train` saves it with the adapter.
        device: Where the head and the adapter run. None selects CUDA if it is available.
        insecure: Whether to use plain text with no token, even off loopback.
        pace: Throttles the connection to this many Mbit/s, to emulate a slow link.
        retry_timeout: For how many seconds a call is retried while the server is unreachable or overloaded.
        check_gradients: Whether `tail` raises an error for forged gradients, as `train` does.
        datagram: Whether `Predictor` sends QUIC datagrams. The network's packet loss then replaces simulated drops.
        deadline: For how many seconds after a prediction's first datagram the server waits for the others.

    Returns:
        The model. Close it, or use it in a `with` statement.

    Raises:
        InputError: An argument is invalid, or the server does not support it.
        AccessError: There are no credentials for `server`, or either end rejects the other's.
        ModelMismatchError: The server does not offer `model` to this device.
        UnreachableError: No server answers.
    """
    if datagram and not 0 < deadline <= MAX_DEADLINE_SECONDS:  # the flag is in milliseconds, and the keyword in seconds
        raise InputError(f"deadline must be in (0, {1e3 * MAX_DEADLINE_SECONDS:g}] ms, got {1e3 * deadline:g} ms.")
    transport = GrpcTransport(server, model=model, insecure=insecure, pace=pace, retry_timeout=retry_timeout)
    verifier = GradientVerifier() if check_gradients else None
    split_model = SplitModel(TailClient(transport, channel or Channel(), codecs, verifier=verifier), head, device)
    if datagram:
        from salt_client.transport.quic import QuicTransport

        with ExitStack() as close_on_failure:
            close_on_failure.enter_context(split_model)
            split_model.quic_transport = QuicTransport(transport, deadline, retry_timeout)
            close_on_failure.pop_all()
    return split_model


def login(server: str, file: str | Path) -> Path:
    """Test the credentials that `salt-server grant` wrote, and store them for later calls of `connect`.

    Args:
        server: HOST:PORT. If no server answers there, the credentials are stored untested.
        file: The credentials file.

    Returns:
        The path of the stored copy.

    Raises:
        InputError: `file` is not a credentials file.
        AccessError: Either end rejects the other's credentials.
    """
    credentials = Credentials.read(Path(file))
    try:
        GrpcTransport(server, credentials=credentials).close()
    except UnreachableError:
        log.warning("No server answers at %s, so the credentials are stored untested.", server)
    except PermissionDeniedError as error:  # the token is valid, and its models may be served later
        log.warning("%s", " ".join(str(error).splitlines()))
    return store_credentials(Address.parse(server), credentials)
