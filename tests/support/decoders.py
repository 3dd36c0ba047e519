"""Random decoders, for tests of their transport."""

import numpy as np

from salt_common.codecs.transform import Decoder, PatchLayout


def create_decoder(feature_shape, seed=0, component_count=24, scale=1.0):
    """Return a decoder that keeps 16 channels, and then `component_count` coefficients of each patch."""
    rng = np.random.default_rng(seed)
    layout = PatchLayout.select(feature_shape)
    channel_basis = scale * rng.normal(0, 0.2, (layout.channel_count, 16))
    patch_basis = rng.normal(0, component_count**-0.5, (16 * layout.patch_area, component_count))
    return Decoder.create(layout, rng.random(layout.channel_count), channel_basis, patch_basis)


def create_coefficients(decoder, sample_count):
    """Return whole numbers, which the rice codec transmits exactly."""
    return np.random.default_rng(0).integers(-3, 4, (sample_count, *decoder.latent_shape)).astype(np.float32)
