"""Selects and opens the backend of an encrypted prediction."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from salt_client.inference.split_model import SplitModel
from salt_client.remote.backend import TailBackend
from salt_client.remote.encrypted_clients import CkksTailClient, SecretSharingTailClient
from salt_client.remote.tail_client import TailClient
from salt_client.transport.grpc import GrpcTransport
from salt_common.encryption.seal import get_seal_context
from salt_common.errors import InputError, ModelMismatchError

ModelFactory = Callable[[], SplitModel]


@dataclass(frozen=True)
class Encryption:
    """Secret sharing with `second_model`, which is connected or connects, or CKKS if that is None."""

    second_model: SplitModel | ModelFactory | None

    def open_backend(self, model: SplitModel, tail_client: TailClient, exit_stack: ExitStack) -> TailBackend:
        """Return the backend for the settings of `tail_client`. `exit_stack` closes a connection that this opens.

        Raises:
            InputError: `model` has datagrams, its tail is not affine, or TenSEAL is missing.
            ModelMismatchError: The second server does not have the fingerprint of `model`.
            SameServerError: The second server is the first.
        """
        if model.quic_transport:
            raise InputError("Encrypted prediction needs every byte, so it cannot use datagrams. Omit --datagram.")
        if self.second_model is None:
            return CkksTailClient(tail_client)
        second_model = open_model(self.second_model, exit_stack)
        return SecretSharingTailClient(tail_client, _select_same_model(second_model, tail_client.transport))


def select_encryption(encrypted: bool, second_model: SplitModel | ModelFactory | None) -> Encryption | None:
    """Return the mode of a `Predictor`, or None for none. Raise InputError if both are set, or TenSEAL is missing."""
    if encrypted and second_model is not None:
        raise InputError("--encrypted and --second-server are mutually exclusive. Pass only one of them.")
    if encrypted:
        get_seal_context()
    return Encryption(second_model) if encrypted or second_model is not None else None


def open_model(model: SplitModel | ModelFactory, exit_stack: ExitStack) -> SplitModel:
    """Return `model` if it is connected. Otherwise call it, and let `exit_stack` close the result."""
    return model if isinstance(model, SplitModel) else exit_stack.enter_context(model())


def _select_same_model(second_model: SplitModel, first_transport: GrpcTransport) -> GrpcTransport:
    """Return the second server's transport for the version and split of `first_transport`."""
    expected = first_transport.model_info
    transport = second_model.tail_client.transport
    if second_model.find_version(expected.fingerprint, expected.split) is None:
        actual = second_model.description
        raise ModelMismatchError(
            f"{first_transport.address} serves {expected.model_version} split at {expected.split}, and "
            f"{transport.address} serves {actual.model_version} split at {actual.split} with another fingerprint.\n"
            "Start both servers with the same weights, classes, preprocessing and --split."
        )
    return transport.with_model_info(expected)
