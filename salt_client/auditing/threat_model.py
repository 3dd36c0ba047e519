"""What an attacker may have, beyond the head, the adapter, auxiliary images and one transmission of each target."""

from enum import Enum, auto


class Requirement(Enum):
    """An input that an attack needs. An audit skips the attacks whose inputs it lacks."""

    TRAINING_TRAFFIC = auto()
    """Every transmission of an image during the training run, described by `AttackContext.transmission_stats`."""

    LOGITS = auto()
    """The tail's logits for the test split, in `AttackContext.test_logits`."""

    GRADIENTS = auto()
    """The gradients of those logits that training would send, which are simulated from `AttackContext.test_scores`."""

    ATTRIBUTE = auto()
    """The values of the user's attribute file, in `AttackContext.attributes`."""
