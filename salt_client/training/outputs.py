"""The disk space that a training run needs for its adapter directory and its checkpoint."""

import math
from contextlib import AbstractContextManager
from pathlib import Path

from salt_client.artifacts.schema import get_convolution_shapes
from salt_client.artifacts.serialization import MAX_ADAPTER_FILE_BYTES
from salt_client.inference.split_model import SplitModel
from salt_client.remote.head import download_head
from salt_client.training.recipe import Recipe
from salt_common.errors import LimitError
from salt_common.utils.outputs import reserve_space

_OVERHEAD_BYTES = 8 << 20  # for the report, the readout, the transform and the digests, whose sizes depend on the data
_CHECKPOINT_WEIGHT_COPIES = 8  # current weights, best weights and two Adam moments, in the old file and the new one


def reserve_adapter_space(directory: Path, model: SplitModel, recipe: Recipe) -> AbstractContextManager[None]:
    """Return a context that reserves space for the adapter `directory`, and requires space for its checkpoint.

    Raises:
        InputError: There is not enough space, on entering the context.
        LimitError: The weights would exceed the size that `load_adapter` accepts.
    """
    shapes = get_convolution_shapes(model.feature_shape, recipe.architecture, recipe.depth, recipe.width)
    weight_bytes = 4 * sum(map(math.prod, shapes))
    if weight_bytes + _OVERHEAD_BYTES > MAX_ADAPTER_FILE_BYTES:
        raise LimitError(
            f"The adapter would have {weight_bytes:,} bytes of weights, and the limit is {MAX_ADAPTER_FILE_BYTES:,}.\n"
            "Use the default recipe, or a split with fewer channels."
        )
    adapter_bytes = len(download_head(model.tail_client.transport)) + weight_bytes + _OVERHEAD_BYTES
    return reserve_space(directory, adapter_bytes, _CHECKPOINT_WEIGHT_COPIES * weight_bytes)
