"""The `Attack` interface and the built-in attacks, which register themselves when this package is imported."""

from salt_client.auditing.attacks import (  # noqa: F401
    decoder_inversion,
    gan_inversion,
    label_inference,
    multi_observation,
    property_inference,
    substitute_adapter,
    unsplit,
    wire_inversion,
)
