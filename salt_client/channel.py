"""The settings of the channel to the server: its simulated drops and its privacy defenses."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, SerializerFunctionWrapHandler, model_serializer

from salt_client.defenses import channel_pruning  # noqa: F401 (it registers a defense that stored channels name)
from salt_client.defenses.accounting import PrivacyGuarantee, add_reconstruction_bound, compute_gaussian_guarantee
from salt_client.defenses.base import Defense, FeatureScale
from salt_client.defenses.binarization import Binarization
from salt_client.defenses.gaussian import GaussianMechanism
from salt_client.defenses.pipeline import DefensePipeline
from salt_client.defenses.r3elu import R3eLU
from salt_client.defenses.serialization import check_serializable, dump_defenses, encode_canonical_json, parse_defenses
from salt_common.channel.drop_pattern import check_burst_length
from salt_common.errors import InputError
from salt_common.utils.validation import check_range

MAX_NOISE = 1e6

_BUILT_IN_KEYWORDS = {Binarization: "binarise", R3eLU: "random_relu", GaussianMechanism: "noise"}


@dataclass(frozen=True)
class Channel:
    """What happens to features between the adapter and the tail. The field names are also the stored keys.

    The order is: `defenses`, binarization, R3eLU, clipping and noise, and then drops. Clipping and noise follow every
    other defense, so that none can weaken their guarantee.

    Attributes:
        loss_rate: The drop rate: the probability that an element is dropped, in each direction.
        noise: The standard deviation of the Gaussian noise that is added to each element of the features.
        cap: Whether to clip each sample's L2 norm before adding noise. Without clipping, the sensitivity is unbounded,
            and an adapter can learn to amplify the features until the noise is negligible.
        rescale: Whether the receiver compensates for dropped elements by scaling up the others.
        binarise: Whether to reduce each sample's features to two levels.
        random_relu: The probability that R3eLU keeps an element, or 0 to disable R3eLU.
        packets: Whether whole packets of interleaved elements are dropped, as they are with datagrams.
        burst: The mean length of a burst of dropped packets in the Gilbert–Elliott model, or 0 for independent drops.
        defenses: Custom defenses, in order. See `Defense`.

    Raises:
        InputError: A value is out of range, or a custom defense is unregistered, repeated or not serializable.
    """

    loss_rate: float = 0.0
    noise: float = 0.0
    cap: bool = True
    rescale: bool = True
    binarise: bool = False
    random_relu: float = 0.0
    packets: bool = False
    burst: float = 0.0
    defenses: Annotated[tuple[Defense, ...], PlainValidator(parse_defenses), PlainSerializer(dump_defenses)] = ()

    def __post_init__(self) -> None:
        check_range("loss_rate", self.loss_rate, 0, 1, open_high=True)
        check_range("noise", self.noise, 0, MAX_NOISE)
        check_range("random_relu", self.random_relu, 0, 1)
        check_burst_length(self.burst)
        _validate_custom_defenses(self.defenses)
        # A NumPy scalar, or a boolean that is derived from one, fails strict validation and JSON serialization.
        for name in ("loss_rate", "noise", "random_relu", "burst"):
            object.__setattr__(self, name, float(getattr(self, name)))

    @property
    def is_defended(self) -> bool:
        """Whether any defense changes the features before they are sent."""
        return bool(self.build_defenses())

    @property
    def is_randomized(self) -> bool:
        """Whether the features get secret randomness, which a server could average over transmissions of an image."""
        return any(defense.is_randomized for defense in self.build_defenses())

    def build_defenses(self, feature_norm: float = 1.0) -> tuple[Defense, ...]:
        """Return all enabled defenses in order of application, for features whose typical L2 norm is `feature_norm`."""
        built_in_defenses = (
            (self.binarise, Binarization()),
            (self.random_relu, R3eLU(self.random_relu, feature_norm)),
            (self.noise, self._build_gaussian(feature_norm)),
        )
        return (*self.defenses, *(defense for is_enabled, defense in built_in_defenses if is_enabled))

    def create_pipeline(self, feature_norm: float) -> DefensePipeline:
        """Return the pipeline of `build_defenses(feature_norm)`."""
        # The label is a stored format: any change to it gives every image a second, independent noise sample.
        settings = (self.noise, self.cap, feature_norm, self.binarise, self.random_relu)
        label = repr([float(value) for value in settings])
        if self.defenses:
            label += encode_canonical_json(self.defenses)
        return DefensePipeline(self.build_defenses(feature_norm), label)

    def compute_privacy_guarantee(
        self, clip_norm: float, fisher_information: float | None = None
    ) -> PrivacyGuarantee | None:
        """Return the differential privacy of one prediction, or None if there is no noise.

        With `fisher_information`, the result also has a bound on the reconstruction error.
        """
        if not self.noise:
            return None
        guarantee = compute_gaussian_guarantee(self._build_gaussian(clip_norm))
        return add_reconstruction_bound(guarantee, fisher_information) if fisher_information else guarantee

    def merge(self, requested: "Channel") -> "Channel":
        """Return this channel, which is an adapter's, with the drops of `requested` and the stronger of each defense.

        Raises:
            InputError: Both have a custom defense whose parameters differ and cannot be ranked.
        """
        defenses = {defense.name: defense for defense in self.build_defenses()}
        for defense in requested.build_defenses():
            defenses[defense.name] = defenses[defense.name].merge(defense) if defense.name in defenses else defense
        r3elu = defenses.get(R3eLU.name)
        gaussian = self._build_gaussian().merge(requested._build_gaussian())  # `cap` applies even where noise is 0
        drop_settings = requested if requested.packets or requested.burst else self
        return replace(
            self,
            loss_rate=requested.loss_rate,
            packets=drop_settings.packets,
            burst=drop_settings.burst,
            noise=gaussian.noise_std,
            cap=gaussian.clip,
            binarise=Binarization.name in defenses,
            random_relu=r3elu.keep_probability if isinstance(r3elu, R3eLU) else 0.0,
            defenses=tuple(defense for defense in defenses.values() if type(defense) not in _BUILT_IN_KEYWORDS),
        )

    def inherit_settings(self, earlier: "Channel") -> "Channel":
        """Return this channel with the stronger of each defense, and with the drop rate of `earlier` if it has none."""
        return earlier.merge(replace(self, loss_rate=self.loss_rate or earlier.loss_rate))

    def check_strength(self, scale: FeatureScale, accepted: "Channel | None" = None) -> None:
        """Raise a SaltError if a defense is negligible at this `scale`. The defenses of `accepted` are skipped."""
        accepted_defenses = accepted.build_defenses(scale.announced_norm) if accepted else ()
        for defense in reversed(self.build_defenses(scale.announced_norm)):
            if defense not in accepted_defenses:
                defense.check_strength(scale)

    def __str__(self) -> str:
        drops = f"{100 * self.loss_rate:g}% {'packet drop rate' if self.packets or self.burst else 'drop rate'}"
        if self.burst:
            drops += f" in bursts of {self.burst:g}"
        other_defenses = replace(self, noise=0.0).build_defenses()
        return ", ".join([drops, str(self._build_gaussian()), *map(str, other_defenses)])

    def _build_gaussian(self, clip_norm: float = 1.0) -> GaussianMechanism:
        return GaussianMechanism(self.noise, self.cap, clip_norm)

    @model_serializer(mode="wrap")
    def _omit_empty_defenses(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave the key out of `dump_document` unless it is used, so that earlier releases can read the result."""
        document = serialize(self)
        if not self.defenses:
            del document["defenses"]
        return document


def _validate_custom_defenses(defenses: tuple[Defense, ...]) -> None:
    if not isinstance(defenses, tuple):
        raise InputError(f"defenses must be a tuple, got {type(defenses).__name__}. Write defenses=(MyDefense(),).")
    for defense in defenses:
        if type(defense) in _BUILT_IN_KEYWORDS:
            keyword = _BUILT_IN_KEYWORDS[type(defense)]
            raise InputError(f"defenses contains the built-in {defense.name} defense. Use Channel({keyword}=...).")
        check_serializable(defense)
    names = [defense.name for defense in defenses]
    if len(set(names)) < len(names):
        raise InputError(f"defenses must have distinct names, got {names}.")
