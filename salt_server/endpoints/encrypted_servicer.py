"""The methods of salt.v1.Tail for encrypted prediction."""

from salt_common.protocol.encrypted import write_encoding
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.services.context import RequestContext
from salt_server.services.encrypted import EncryptedService


class EncryptedServicer:
    """Adapts an EncryptedService to protobuf messages. Its methods have the names of the RPCs."""

    def __init__(self, service: EncryptedService) -> None:
        self._service = service

    async def DescribeAffine(
        self, request: pb.DescribeAffineRequest, context: RequestContext
    ) -> pb.DescribeAffineResponse:
        """Return the encoding of the tail, or raise the InputError that names a split whose tail is affine."""
        encoding = await self._service.describe_tail(request.fingerprint, request.uses_ckks, context)
        return pb.DescribeAffineResponse(encoding=write_encoding(encoding), server_id=self._service.server_id)

    async def ForwardEncrypted(
        self, request: pb.ForwardEncryptedRequest, context: RequestContext
    ) -> pb.ForwardEncryptedResponse:
        """Return the encrypted outputs of one sample."""
        outputs, encoding = await self._service.evaluate_ciphertexts(
            request.fingerprint, request.ciphertexts, request.key_id, request.public_key, context
        )
        return pb.ForwardEncryptedResponse(bodies=outputs.bodies, masks=outputs.masks, digest=encoding.digest)

    async def ForwardShare(self, request: pb.ForwardShareRequest, context: RequestContext) -> pb.ForwardShareResponse:
        """Return a share of the outputs of one sample."""
        share, encoding = await self._service.evaluate_share(request.fingerprint, request.share, context)
        return pb.ForwardShareResponse(share=share, digest=encoding.digest, server_id=self._service.server_id)
