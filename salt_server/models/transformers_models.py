"""Loads an image classifier or an image encoder of transformers. No code from a repository is run."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError, SaltError, summarize_error
from salt_server.models.model import Model
from salt_server.models.preprocessing_files import convert_image_processor
from salt_server.models.weights import WeightsFile, create_mismatch_error, select_weights
from salt_server.models.wrapper import NetworkWrapper

# An encoder, alone or with a head that only pretraining uses.
_ENCODER_ARCHITECTURE = re.compile(r"(?!.*For[A-Z][a-z])\w*|\w+For(PreTraining|MaskedImageModeling)")
_TEST_IMAGE_SHAPE = (301, 403, 3)
_MAX_PIXEL_ERROR = 1.5 / 255  # on a CPU without AVX2, torchvision rounds differently


def load_transformers_model(
    name: str, location: str, weights: WeightsFile | None, *, requires_preprocessing: bool
) -> Model:
    """Load the model at `location`, which is a directory or a repository of the Hugging Face Hub.

    Args:
        name: The name that clients see.
        location: The argument of `from_pretrained`.
        weights: Replaces the model's weights.
        requires_preprocessing: Whether to fail if the image processor is missing, or cannot be reproduced.

    Raises:
        InputError: transformers is not installed, or the model is invalid, incomplete or of another kind.
    """
    if importlib.util.find_spec("transformers") is None:
        raise InputError(f"{name} needs transformers. Install SALT's extra of that name, or pip install transformers.")
    try:
        with _silence_transformers():
            network = _load_network(name, location, weights)
            model = wrap_transformers_network(name, network)
            return _add_preprocessing(model, network, location, requires_preprocessing)
    except SaltError:
        raise
    except Exception as error:  # transformers raises many exception types
        raise InputError(
            f"Cannot load {name}: {summarize_error(error)}.\nCheck its files, or build it with --model module:function."
        ) from error


def wrap_transformers_network(name: str, network: Any, *, is_bgr: bool = False) -> Model:
    """Return a model that gives the logits of `network`, or else its embedding. It has ImageNet's preprocessing."""
    wrapper = NetworkWrapper(network, partial(_compute_output, is_bgr=is_bgr))
    if "ForImageClassification" not in type(network).__name__:
        return Model(name, wrapper, Preprocessing(), returns_embedding=True)
    labels = network.config.id2label
    return Model(name, wrapper, Preprocessing(), tuple(str(labels[index]) for index in sorted(labels)))


def _compute_output(network: Any, images: torch.Tensor, *, is_bgr: bool) -> torch.Tensor:
    if is_bgr:
        images = images.flip(1)
    output = getattr(network, "get_image_features", network)(pixel_values=images, return_dict=True)
    for key in ("logits", "image_embeds", "pooler_output"):
        if output.get(key) is not None:
            return output[key].flatten(1)
    states = output["last_hidden_state"]
    if states.ndim == 4:
        return states.mean((2, 3))
    has_class_token = any(name.endswith("cls_token") for name, _ in network.named_parameters())
    return states[:, 0] if has_class_token else states.mean(1)


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    """Disable progress bars and load reports, which would corrupt the JSON log. `_load_network` checks the same."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _load_config(name: str, location: str) -> Any:
    import transformers

    document, _ = transformers.PreTrainedConfig.get_config_dict(location)
    if document.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name} has the model_type {document.get('model_type')!r}, which transformers {transformers.__version__} "
            "lacks, and remote code is never run.\nUpgrade transformers, or build it with --model module:function."
        )
    if document.get("quantization_config"):
        raise InputError(f"{name} is quantized, so it has no gradients. Serve its floating-point version.")
    config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    # A configuration can name kernels on the Hub, which transformers would download and run.
    config._attn_implementation = None
    config._experts_implementation = None
    return config


def _select_network_class(name: str, config: Any) -> Any:
    import transformers

    architecture = (config.architectures or [""])[0]
    is_classifier = "ForImageClassification" in architecture
    network_class = None
    if is_classifier or "Vision" in architecture:  # such as CLIPVisionModelWithProjection, which AutoModel lacks
        network_class = getattr(transformers, architecture, None)
    if network_class is None:
        mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING if is_classifier else transformers.MODEL_MAPPING
        network_class = mapping.get(type(config), None)
    if isinstance(network_class, tuple):
        network_class = network_class[0]
    takes_images = hasattr(network_class, "get_image_features") or (
        getattr(network_class, "main_input_name", None) == "pixel_values"
    )
    if not takes_images or not (is_classifier or _ENCODER_ARCHITECTURE.fullmatch(architecture)):
        raise InputError(f"{name} is a {architecture or config.model_type}. Serve an image classifier or encoder.")
    return network_class


def _load_network(name: str, location: str, file: WeightsFile | None) -> nn.Module:
    config = _load_config(name, location)
    network_class = _select_network_class(name, config)
    weights = None
    if file:
        with torch.device("meta"):
            template = network_class(config)
        weights = select_weights(file, template)
        classifier_keys = [key for key in template.state_dict() if re.fullmatch(r"classifier\.(\w+\.)?weight", key)]
        if classifier_keys and classifier_keys[-1] in weights:
            config.num_labels = len(weights[classifier_keys[-1]])  # the names stay if the count is unchanged
    network, report = network_class.from_pretrained(
        None if file else location,
        config=config,
        state_dict=weights,  # transformers renames the keys of its earlier releases
        dtype=torch.float32,
        weights_only=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # An encoder that was trained without its pooler would get a random one.
    if any(key.startswith("pooler.") for key in report["missing_keys"]):
        network.pooler = None
    if hasattr(network, "get_image_features") and hasattr(network, "text_model"):
        del network.text_model
    _check_load_report(report, network, weights or {}, file.path if file else name)
    for parameter_name, parameter in network.named_parameters():
        if parameter_name.endswith("mask_token") and parameter_name in report["missing_keys"]:
            parameter.data.zero_()  # it is unused, but the fingerprint covers it
    return network


def _check_load_report(report: dict[str, Any], network: nn.Module, weights: dict[str, Any], source: Any) -> None:
    """Raise InputError for any tensor that transformers initialized at random, or left out of a vendor's `weights`."""
    expected_shapes = {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}
    actual_shapes = {key: tuple(shape) for key, shape, _ in report["mismatched_keys"]}
    actual_shapes |= {key: tuple(weights[key].shape) for key in report["unexpected_keys"] if key in weights}
    missing_keys = [
        key
        for key in report["missing_keys"]
        if key in expected_shapes and not key.endswith(("num_batches_tracked", "mask_token"))
    ]
    if missing_keys or actual_shapes:
        raise create_mismatch_error(source, sorted([*missing_keys, *actual_shapes]), actual_shapes, expected_shapes)


def _add_preprocessing(model: Model, network: nn.Module, location: str, is_required: bool) -> Model:
    import transformers

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if not is_required:
            return model
        raise InputError(
            f"{model.name} has no preprocessor_config.json that transformers loads without remote code.\n"
            "Save the image processor beside the model, or give --preprocessing."
        ) from error
    config = processor.to_dict()
    is_bgr = bool(config.get("do_flip_channel_order"))
    model = wrap_transformers_network(model.name, network, is_bgr=is_bgr)
    try:
        preprocessing = convert_image_processor(config, model.name)
        if is_required:
            _check_preprocessing(preprocessing, processor, is_bgr, model.name)
    except InputError:
        if is_required:
            raise
        return model
    return replace(model, preprocessing=preprocessing)


def _check_preprocessing(preprocessing: Preprocessing, processor: Any, is_bgr: bool, name: str) -> None:
    """Raise InputError unless `preprocessing` and `processor` convert a test image to the same input."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, _TEST_IMAGE_SHAPE, dtype=np.uint8))
    expected = processor(image, return_tensors="pt")["pixel_values"].numpy()
    actual = preprocessing.normalize(preprocessing.resize_and_crop(image)[None])
    if is_bgr:
        actual = actual[:, ::-1]
    if actual.shape != expected.shape or np.abs(actual - expected).mean() * min(preprocessing.std) > _MAX_PIXEL_ERROR:
        raise InputError(
            f"The {type(processor).__name__} of {name} does more than resize, crop and normalize to a fixed size.\n"
            "Give its nearest equivalent with --preprocessing."
        )
