"""Caches the decoders that devices upload. On a miss, the device sends its decoder again."""

from collections.abc import Collection
from weakref import WeakValueDictionary

from salt_common.errors import DecoderNotFoundError
from salt_common.protocol.model_info import ModelVersion
from salt_server.limits import DECODER_CACHE_BYTES, DECODER_CACHE_BYTES_PER_CLIENT
from salt_server.runtime.route import Route
from salt_server.scheduling.upload_cache import UploadCache


class DecoderCache(UploadCache[Route]):
    """Holds the route through each decoder. The arguments are those of `UploadCache`."""

    def __init__(
        self, capacity: int = DECODER_CACHE_BYTES, owner_capacity: int = DECODER_CACHE_BYTES_PER_CLIENT
    ) -> None:
        super().__init__(capacity, owner_capacity, lambda route: route.decoder_bytes)
        self._shared_routes: WeakValueDictionary[tuple, Route] = WeakValueDictionary()

    def get(self, owner: str, decoder_id: bytes) -> Route:
        """Return the route through a decoder.

        Raises:
            DecoderNotFoundError: `owner` has not uploaded the decoder, or it was evicted.
        """
        route = self.find_value(owner, decoder_id)
        if route is None:
            raise DecoderNotFoundError("decoder_id is unknown or was evicted. Send the decoder and the fingerprint.")
        return route

    def put(self, owner: str, upload_id: bytes, value: Route) -> None:
        # Devices with the same adapter share one copy, and a dynamic batch decodes their samples together.
        route = self._shared_routes.setdefault((id(value.split), value.decoder, value.version), value)
        super().put(owner, upload_id, route)

    def evict_versions(self, versions: Collection[ModelVersion]) -> None:
        """Remove every route to one of `versions`."""
        self.evict_values(lambda route: route.version in versions)
