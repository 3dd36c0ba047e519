"""The exception hierarchy for failures that a user can act on. Each message names the cause and the remedy."""


class SaltError(Exception):
    """The base class of every expected failure."""


class InputError(SaltError, ValueError):
    """An argument, a file or a message is invalid."""


class UnregisteredNameError(InputError):
    """A codec or a defense is not registered in this process. A file that names it is not necessarily damaged."""


class LimitError(SaltError):
    """A size or count exceeds a documented limit."""


class QuotaExceededError(LimitError):
    """A call exceeds the device's daily quota. A client receives it as a LimitError."""


class ModelMismatchError(SaltError):
    """The server's model is not the one that an adapter or a connection was created for."""


class GraphNotFoundError(SaltError):
    """The server's cache has no autograd graph for a graph ID."""


class DecoderNotFoundError(SaltError):
    """The server's cache has no decoder of this client for a decoder ID, or no public key for a key ID."""


class SameServerError(SaltError):
    """Both addresses of secret sharing lead to one server."""


class AccessError(SaltError):
    """The client or the server rejected its peer's credentials."""


class PermissionDeniedError(AccessError):
    """The device's token is valid, but its grant does not allow the call."""


class ServerError(SaltError):
    """The server failed, or its response is invalid."""


class GradientVerificationError(ServerError):
    """The server's gradients are inconsistent with its logits."""


class LostError(ServerError):
    """Too many of one prediction's datagrams were lost. The next prediction may succeed."""


class UnreachableError(ServerError):
    """The server does not respond. The same call may succeed later."""


class ServerOverloadedError(ServerError):
    """The server has no capacity for the call. The same call may succeed after `retry_after_seconds`."""

    def __init__(self, message: str, retry_after_seconds: float = 0.1) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated and without final punctuation, for quoting in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".:")
