"""The path of a call's tensor to the logits: a device's decoder, if it has one, and then the tail of a split."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from salt_common.codecs.quantization import QuantizedBatch
from salt_common.codecs.transform import Decoder
from salt_common.protocol.model_info import ModelVersion
from salt_common.protocol.tensors import check_values
from salt_common.utils.typing import Floats
from salt_server.output_defenses import apply_output_defenses
from salt_server.runtime.split_builder import ServedSplit


@dataclass(frozen=True)
class Route:
    """Converts between a call's inputs and the features of `split`.

    Args:
        split: The split whose tail runs.
        decoder: None if the inputs are features. Otherwise they are its coefficients. It holds torch tensors, since
            the threads of NumPy's BLAS would compete with torch's.
        version: The version that `split` belongs to.
    """

    split: ServedSplit
    decoder: Decoder | None = None
    version: ModelVersion = field(default_factory=ModelVersion)

    @classmethod
    def load(cls, split: ServedSplit, decoder_content: bytes) -> "Route":
        """Return the route through a serialized, untrusted decoder. Raise InputError if it is invalid for `split`."""
        return cls(split, Decoder.from_bytes(decoder_content, split.feature_shape).map_arrays(torch.from_numpy))

    @cached_property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample on the wire. It has at most as many elements as the features."""
        return self.decoder.latent_shape if self.decoder else self.split.feature_shape

    @property
    def decoder_bytes(self) -> int:
        """The decoder's memory."""
        return self.decoder.nbytes if self.decoder else 0

    def decode(self, inputs: QuantizedBatch) -> Floats | QuantizedBatch:
        """Return the features of validated `inputs`. Raise InputError if the decoder makes a value too large."""
        if self.decoder is None:
            return inputs
        features = self.decoder.decode(torch.from_numpy(inputs.to_floats())).numpy()
        check_values(features)
        return features

    def backward(self, feature_gradient: Floats) -> Floats:
        """Return the gradient of the inputs, given that of the features, after the tail's defenses."""
        gradient = feature_gradient
        if self.decoder is not None:
            gradient = self.decoder.backward(torch.from_numpy(feature_gradient)).contiguous().numpy()
        return apply_output_defenses(self.split.tail.defenses, "gradients", gradient)
