"""Converts a saved adapter to a torch module."""

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.artifacts.serialization import create_damage_error
from salt_client.nn.adapters import Adapter, restore_adapter


def build_adapter_module(adapter: SavedAdapter) -> Adapter | None:
    """Return the module of `adapter` in evaluation mode, or None if it has only a readout.

    Raises:
        InputError: The weights do not match the architecture.
    """
    if adapter.architecture is None:
        return None
    try:
        return restore_adapter(adapter.model.feature_shape, adapter.architecture, adapter.weights)
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise create_damage_error(adapter.name, error) from error
