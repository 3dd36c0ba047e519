"""Defines a classifier together with its preprocessing and class names."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from salt_common.data.preprocessing import Preprocessing
from salt_server.models.class_files import ClassNames
from salt_server.models.fingerprints import compute_format_1_fingerprint, create_fingerprint_function


@dataclass(frozen=True)
class Model:
    """A complete classifier, before it is split.

    Attributes:
        name: The name that clients see.
        network: Maps a batch of normalized images to logits. A single logit is that of the second of two classes.
        preprocessing: Converts an image to the network's input.
        classes: The class names in the order of the logits. If empty, the classes are named by their index.
        format_1_classes: The names that the first release loaded from the same source, or None if they are `classes`.
        format_1_preprocessing: Likewise for `preprocessing`.
        wordnet_ids: The WordNet id of each class, or empty if they are unknown.
        returns_embedding: Whether `network` has no classifier, and returns an embedding instead of logits.
    """

    name: str
    network: nn.Module
    preprocessing: Preprocessing
    classes: tuple[str, ...] = ()
    format_1_classes: tuple[str, ...] | None = None
    format_1_preprocessing: Preprocessing | None = None
    wordnet_ids: tuple[str, ...] = ()
    returns_embedding: bool = False

    def replace_classes(self, classes: ClassNames) -> "Model":
        """Return a copy with other class names."""
        return replace(
            self, classes=classes.names, wordnet_ids=classes.wordnet_ids, format_1_classes=classes.format_1_names
        )

    def compute_fingerprint(self, split: str) -> str:
        """Return the hash that identifies this model at `split`. It depends on neither the machine nor `name`."""
        return create_fingerprint_function(self.network, self.classes, self.preprocessing)(split)

    def compute_format_1_fingerprint(self, split: str) -> str:
        """Return the fingerprint that adapters and checkpoints of format 1 store for this model."""
        return compute_format_1_fingerprint(self.network, split, *self.get_format_1_settings())

    def get_format_1_settings(self) -> tuple[tuple[str, ...], Preprocessing]:
        """Return the class names and the preprocessing that files of format 1 were trained with."""
        classes = self.classes if self.format_1_classes is None else self.format_1_classes
        return classes, (self.format_1_preprocessing or self.preprocessing).to_version_1()

    def create_calibration_batch(self, batch_size: int) -> torch.Tensor:
        """Return normalized inputs for measuring the network: fixed noise with detail at every scale, as photos have.

        The `feature_norm` that clients clip to is measured on these exact values, so `create_synthetic_images`, whose
        values differ, cannot replace them.
        """
        _, height, width = self.preprocessing.input_size
        generator = torch.Generator().manual_seed(0)
        images = torch.full((batch_size, 3, height, width), 0.5)
        for level in range(1, max(height, width, 2).bit_length()):
            side = 2**level
            luminance = torch.randn(batch_size, 1, side, side, generator=generator)
            color = torch.randn(batch_size, 3, side, side, generator=generator)
            images += F.interpolate(luminance + 0.3 * color, (height, width), mode="bilinear") * 0.3 / side**0.5
        pixels = (images.clamp(0, 1) * 255).permute(0, 2, 3, 1).numpy().astype(np.uint8)
        return torch.from_numpy(self.preprocessing.normalize(pixels))
