"""Attaches a decoder or a public key to a gRPC request if the server lacks it."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from salt_common.errors import DecoderNotFoundError


class Uploader:
    """Uploads a value within the request that needs it, so that any replica can answer. It is thread-safe.

    Args:
        id_fields: The fields of every request, which name the value.
        upload_fields: The fields that are added after a miss.
        is_new: Whether no server can have the value yet. The first request then uploads it without a miss.
    """

    def __init__(
        self, id_fields: Mapping[str, object], upload_fields: Mapping[str, object], *, is_new: bool = False
    ) -> None:
        self._id_fields = id_fields
        self._upload_fields = upload_fields
        self._is_new = is_new
        self._upload_count = 0
        self._lock = threading.Lock()

    def identify_request(self, request: Any) -> None:
        """Set the `id_fields` of `request`."""
        _set_fields(request, self._id_fields)

    def send_request(self, request: Any, send: Callable[[Any], Any]) -> Any:
        """Return `send(request)`. After a miss, set the request's `upload_fields`, and repeat it.

        Of the calls that miss concurrently, one uploads the value, and the others then repeat their request without.
        """
        previous_upload_count = self._upload_count
        if previous_upload_count or not self._is_new:
            with suppress(DecoderNotFoundError):
                return send(request)
        with self._lock:
            if self._upload_count == previous_upload_count:
                return self._send_with_upload(request, send)
        with suppress(DecoderNotFoundError):  # the upload may have reached another replica
            return send(request)
        return self._send_with_upload(request, send)

    def _send_with_upload(self, request: Any, send: Callable[[Any], Any]) -> Any:
        _set_fields(request, self._upload_fields)
        response = send(request)
        self._upload_count += 1
        return response


def _set_fields(message: Any, fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        setattr(message, name, value)
