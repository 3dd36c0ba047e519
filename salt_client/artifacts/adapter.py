"""A trained adapter, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from salt_client.channel import Channel
from salt_client.data.split_history import Digests, create_empty_digests
from salt_client.defenses.accounting import TransmissionStats
from salt_client.remote.classifier import DeviceModel
from salt_client.remote.novelty import NoveltyDetector
from salt_client.remote.readout import Readout
from salt_client.remote.transform import Transform
from salt_common.codecs.base import Codec
from salt_common.data.preprocessing import Preprocessing
from salt_common.protocol.model_info import ModelInfo


@dataclass(frozen=True)
class SavedAdapter:
    """Everything that is needed to use a trained adapter again. `train` and `load_adapter` create it.

    Attributes:
        model: The served model that it was trained for.
        preprocessing: The model's preprocessing, with the white levels of the training images, and with another mean
            and std if their contrast is normalized.
        classes: The class names of the training data.
        readout: Maps the model's logits, and optionally the statistics of `device_model`, to the user's classes.
        channel: The drop rate and the defenses that it was trained with.
        codec: The codec of predictions that are sent as features.
        head: The head, as an ONNX file.
        transform: Maps the adapted features to the coefficients that are sent in their place, if there is one.
        architecture: The arguments of `build_adapter`, or None if no adapter was better than the readout alone.
        weights: The adapter's state dictionary.
        device_model: Classifies the head's output with no server. None in format 1.
        detector: Marks normalized logits that are unlike those of every class. None in format 1.
        training_digests: A digest of each training and validation image, so that `evaluate` can exclude them. It is
            empty in an export.
        validation_digests, test_digests: Likewise for the validation and the test images, which keep their split when
            training continues. They are also empty in format 1.
        transmission_stats: How often training sent each image.
        nonce: Selects the noise of this adapter among those of the device's noise key. It is not secret.
        training: The resolved settings of the run that trained it, as a record. None in format 1.
        exported: The adapter as an ONNX file, or None if it has not been exported.
        name: What error messages call it. For a loaded adapter, this is its directory.
    """

    model: ModelInfo
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    readout: Readout
    channel: Channel
    codec: Codec
    head: bytes = field(repr=False)
    transform: Transform | None = field(default=None, repr=False)
    architecture: dict[str, Any] | None = None
    weights: dict[str, NDArray] = field(default_factory=dict, repr=False)
    device_model: DeviceModel | None = field(default=None, repr=False)
    detector: NoveltyDetector | None = field(default=None, repr=False)
    training_digests: Digests = field(default_factory=create_empty_digests, repr=False)
    validation_digests: Digests = field(default_factory=create_empty_digests, repr=False)
    test_digests: Digests = field(default_factory=create_empty_digests, repr=False)
    transmission_stats: TransmissionStats = field(default_factory=TransmissionStats)
    nonce: str = ""
    training: dict[str, Any] | None = field(default=None, repr=False)
    exported: bytes | None = field(default=None, repr=False)
    name: str = "The adapter"

    @property
    def setup_bytes(self) -> int:
        """The size of the decoder, which a device uploads once to each replica, unless it has a defense."""
        return len(self.transform.decoder.to_bytes()) if self.transform and not self.channel.is_defended else 0
