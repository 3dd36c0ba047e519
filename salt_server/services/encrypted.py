"""Evaluates an affine tail on ciphertexts and on secret shares."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from salt_common.encryption.ckks import CkksMap, EncryptedOutputs, read_public_key
from salt_common.encryption.fixed_point import AffineEncoding, FixedPointMap
from salt_common.encryption.secret_sharing import multiply_share, read_share
from salt_common.errors import DecoderNotFoundError, InputError
from salt_common.protocol.encrypted import compute_key_id
from salt_server.limits import KEY_CACHE_BYTES, KEY_CACHE_BYTES_PER_CLIENT
from salt_server.scheduling.upload_cache import UploadCache
from salt_server.services.context import RequestContext
from salt_server.services.splits import SplitRouter, wait_for_result
from salt_server.services.tail import TailService

T = TypeVar("T")


class EncryptedService:
    """Answers encrypted predictions, with the grants, quotas and workers of `service`. Use it on the event loop.

    Each method raises what `ModelRouter` does, and InputError if the tail is not affine or the input is malformed.
    A call counts as one sample, and is validated before it is queued.

    Attributes:
        server_id: Lets a device notice that two addresses lead to this one server.
    """

    def __init__(self, service: TailService, server_id: bytes) -> None:
        self.server_id = server_id
        self._service = service
        self._key_cache: UploadCache[np.void] = UploadCache(
            KEY_CACHE_BYTES, KEY_CACHE_BYTES_PER_CLIENT, lambda key: key.nbytes
        )

    async def describe_tail(self, fingerprint: str, uses_ckks: bool, context: RequestContext) -> AffineEncoding:
        """Prepare the tail, also for CKKS if `uses_ckks` is set, and return its encoding."""
        if uses_ckks:
            return (await self._find_ckks_map(fingerprint, context)).encoding
        return (await self._find_affine_map(fingerprint, context)).encoding

    async def evaluate_share(
        self, fingerprint: str, content: bytes, context: RequestContext
    ) -> tuple[bytes, AffineEncoding]:
        """Return a share of the outputs and their encoding, for a share of the inputs."""
        affine_map = await self._find_affine_map(fingerprint, context)
        share = read_share(content, affine_map.encoding)
        return await self._compute_sample(lambda: multiply_share(affine_map, share), context), affine_map.encoding

    async def evaluate_ciphertexts(
        self, fingerprint: str, content: bytes, key_id: bytes, public_key: bytes, context: RequestContext
    ) -> tuple[EncryptedOutputs, AffineEncoding]:
        """Return the encrypted outputs and their encoding. `public_key` is cached, or is empty to use the cached one.

        Raises:
            DecoderNotFoundError: `public_key` is empty, and the cache has no `key_id` of the calling device.
        """
        ckks_map = await self._find_ckks_map(fingerprint, context)
        ciphertexts = ckks_map.read_ciphertexts(content)
        key = self._add_key(key_id, public_key, context) if public_key else self._find_key(key_id, context)
        outputs = await self._compute_sample(lambda: ckks_map.multiply_ciphertexts(ciphertexts, key), context)
        return outputs, ckks_map.encoding

    def _add_key(self, key_id: bytes, public_key: bytes, context: RequestContext) -> np.void:
        key = read_public_key(public_key)
        if key_id != (expected_id := compute_key_id(public_key)):
            raise InputError(f"key_id does not match public_key. Send {expected_id.hex()}.")
        self._key_cache.put(context.device_id, key_id, key)
        return key

    def _find_key(self, key_id: bytes, context: RequestContext) -> np.void:
        key = self._key_cache.find_value(context.device_id, key_id)
        if key is None:
            raise DecoderNotFoundError("key_id is unknown or was evicted. Send public_key.")
        return key

    async def _find_affine_map(self, fingerprint: str, context: RequestContext) -> FixedPointMap:
        with context.metrics.time_stage("queue"):
            router, split = await self._find_split(fingerprint, context)
            return await wait_for_result(router.model.earlier_splits.get_affine_map(split))

    async def _find_ckks_map(self, fingerprint: str, context: RequestContext) -> CkksMap:
        with context.metrics.time_stage("queue"):
            router, split = await self._find_split(fingerprint, context)
            return await wait_for_result(router.model.earlier_splits.get_ckks_map(split))

    async def _find_split(self, fingerprint: str, context: RequestContext) -> tuple[SplitRouter, str]:
        router, split = await self._service.find_split(fingerprint, context)
        if any(defense.output == "logits" for defense in router.model.tail.defenses):
            raise InputError(
                "This model is served with --top-logits or --logit-step, which cannot apply to encrypted logits.\n"
                "Predict without encryption, or ask the server's owner for a version without them."
            )
        return router, split

    async def _compute_sample(self, function: Callable[[], T], context: RequestContext) -> T:
        def run_timed() -> T:
            with context.metrics.time_stage("tail"):
                return function()

        self._service.charge_samples(1, context)
        return await self._service.run_on_worker(run_timed, context)
