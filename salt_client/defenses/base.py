"""The interface of a defense, which transforms features before they leave the device, and its registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar, TypeVar

from salt_client.defenses.prf import RandomSampler
from salt_common.errors import InputError
from salt_common.utils.documents import FORBID_UNKNOWN_KEYS, dump_document, parse_document
from salt_common.utils.registry import Registry
from salt_common.utils.typing import Floats

DefenseT = TypeVar("DefenseT", bound="Defense")

Backward = Callable[[Floats], Floats]
"""Maps the gradient of a defense's output to the gradient of its input."""

MIN_NOISE_RATIO = 0.1
"""The minimum ratio of the noise to the features' RMS. Below it, the signal-to-noise ratio exceeds 20 dB."""


@dataclass(frozen=True)
class FeatureScale:
    """The magnitude of the features that a defense must hide. The server chooses it, so it is not trusted.

    Attributes:
        server: The server's address, for error messages.
        shape: The shape of one sample's features.
        announced_norm: The L2 norm that the server announces for one sample.
        measure_norm: Runs the head on synthetic images, and returns the mean L2 norm of its output.
    """

    server: str
    shape: tuple[int, ...]
    announced_norm: float
    measure_norm: Callable[[], float]


class Defense(ABC):
    """A transformation of the features that makes them reveal less to the server.

    To add one, write a frozen dataclass whose fields are its parameters, implement `apply`, and register it:

        @salt_client.register_defense("dropout")
        @dataclass(frozen=True)
        class Dropout(salt_client.Defense):
            rate: float
            is_randomized = True

            def apply(self, features, random_source):
                mask = random_source.sample_uniform(features.shape[1]) > self.rate
                return features * mask, lambda gradient: gradient * mask

        salt_client.connect(server, channel=salt_client.Channel(defenses=(Dropout(0.5),)))

    Attributes:
        name: The name under which it is stored. `register_defense` sets it.
        is_randomized: Whether `apply` uses its `random_source`. Training then limits how often it sends each image,
            because the server could average the transmissions.
    """

    __pydantic_config__ = FORBID_UNKNOWN_KEYS

    name: ClassVar[str]
    is_randomized: ClassVar[bool] = False

    @abstractmethod
    def apply(self, features: Floats, random_source: RandomSampler) -> tuple[Floats, Backward]:
        """Transform a batch. Several threads may call this at once.

        The result must depend only on the arguments and the parameters. Equal features get equal Gaussian noise, so a
        server could cancel that noise between two different results.

        Args:
            features: A read-only float32 array with one flat row for each sample.
            random_source: Secret random values for each sample.

        Returns:
            The transformed features, of the same shape, and their backward function.
        """

    @property
    def prf_label(self) -> str:
        """The label that separates this defense's random values from those of the others. It must never change."""
        return f"defense {self.name}"

    def to_dict(self) -> dict[str, Any]:
        """Return the parameters as JSON values. By default they are the dataclass fields, or the attributes."""
        return dump_document(self) if is_dataclass(self) else dict(vars(self))

    @classmethod
    def from_dict(cls: type[DefenseT], parameters: Mapping[str, Any]) -> DefenseT:
        """Return the defense whose `to_dict` gave `parameters`."""
        return parse_document(cls, parameters) if is_dataclass(cls) else cls(**parameters)

    def merge(self: DefenseT, requested: DefenseT) -> DefenseT:
        """Return a defense that is as strong as both this one, which is an adapter's, and the connection's.

        Raises:
            InputError: The parameters differ, and the class does not override this method to rank them.
        """
        if requested.to_dict() != self.to_dict():
            raise InputError(
                f"The adapter was trained with {self}, but the channel requests {requested}.\n"
                f"Remove it from Channel(defenses=...), or implement {type(self).__name__}.merge."
            )
        return self

    def check_strength(self, scale: FeatureScale) -> None:  # noqa: B027 (the hook is optional)
        """Raise a SaltError if this defense would hide nothing in features of this `scale`."""

    def __str__(self) -> str:
        parameters = ", ".join(f"{key}={value}" for key, value in self.to_dict().items())
        return f"{self.name}({parameters})"


DEFENSES: Registry[Defense] = Registry("defense")


def register_defense(name: str) -> Callable[[type[DefenseT]], type[DefenseT]]:
    """Return a class decorator that registers a `Defense`, so that adapters and checkpoints can store it.

    Args:
        name: The name in stored files. Every process that loads such a file must register the class first.

    Raises:
        InputError: `name` is already registered.
    """

    def register_class(defense_class: type[DefenseT]) -> type[DefenseT]:
        DEFENSES.register(name)(defense_class)
        defense_class.name = name
        return defense_class

    return register_class
