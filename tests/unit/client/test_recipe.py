"""Every Recipe field is checked when the recipe is created."""

import re
from dataclasses import fields, replace

import pytest

import salt_client
from salt_common.errors import InputError


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("patience", 0),
        ("epochs", 2.5),
        ("batch_size", True),
        ("pipeline_depth", 10**6),
        ("width", 0),
        ("width", 10**6),
        ("depth", 17),
        ("form", "parallel"),
        ("optimizer", "sgd"),
        ("architecture", "wide"),
        ("temperature", True),
        ("temperature", 0),
        ("distillation_weight", 1.5),
        ("label_smoothing", -0.1),
        ("learning_rate", 0),
        ("weight_decay", float("inf")),
        ("loss_tolerance", float("nan")),
        ("codecs", "int8"),
        ("augment", "no"),
    ],
)
def test_invalid_value_is_named(name, value):
    with pytest.raises(InputError, match=f"^{name} must be .*, got {re.escape(repr(value))}"):
        replace(salt_client.DEFAULT, **{name: value})


@pytest.mark.parametrize("name", [field.name for field in fields(salt_client.DEFAULT)])
def test_every_field_rejects_a_wrong_type(name):
    with pytest.raises(InputError, match=f"^{name} must be"):
        replace(salt_client.DEFAULT, **{name: [1]})
