import math
from dataclasses import replace

import pytest

from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_common.protocol.model_info import ModelInfo, Revision

CLASSES = ("cat", "dog")
PREPROCESSING = Preprocessing((3, 8, 8))
MODEL_INFO = ModelInfo("fingerprint", "model", "layer1", CLASSES, PREPROCESSING, (8, 4, 4), 1.0, 64, "0" * 64)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"feature_shape": (8,)}, "2 or 3 dimensions, got 1"),
        ({"feature_shape": (8, 0)}, "size of feature_shape .* got 0"),
        ({"feature_shape": (1024, 1024)}, r"max_batch must be in \[1, 32\], got 64"),
        ({"max_batch": 0}, r"max_batch must be in \[1, 1024\], got 0"),
        ({"classes": ("cat",)}, "classes must be at least 2, got 1"),
        ({"feature_norm": math.inf}, "feature_norm .* got inf"),
        ({"head_sha256": "../head"}, "head_sha256 .* got '../head'"),
        ({"earlier_revisions": (Revision("old", ("cat",), PREPROCESSING),)}, "2 classes, got 1"),
        ({"earlier_revisions": (Revision("old", CLASSES, Preprocessing((3, 9, 9))),)}, r"got \(3, 9, 9\)"),
    ],
)
def test_validation_error_names_the_field_and_value(fields, reason):
    with pytest.raises(InputError, match=reason):
        replace(MODEL_INFO, **fields)
