"""Loads timm's and torchvision's models, with their published preprocessing and class names."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError, summarize_error
from salt_server.models.architectures import build_network
from salt_server.models.class_files import ClassNames
from salt_server.models.fine_tuned import load_fine_tuned
from salt_server.models.imagenet import get_imagenet_classes
from salt_server.models.model import Model
from salt_server.models.preprocessing_files import compute_crop_fraction, convert_timm_config
from salt_server.models.weights import WeightsFile

_TRANSFORM_INPUT_ARCHITECTURES = ("googlenet", "inception_v3")


def load_timm(name: str, weights: WeightsFile | None) -> Model:
    """Load timm's model `name`, with `weights`, or else with its published weights.

    Raises:
        InputError: `name` is unknown, the download failed, or the weights do not match the architecture.
    """
    import timm

    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. Choose one of timm.list_pretrained(), such as resnet18.a1_in1k.")
    return load_timm_source(f"timm/{name}", name, weights)


def load_timm_source(name: str, source: str, weights: WeightsFile | None) -> Model:
    """Load `source`, an argument of `timm.create_model`, as the model `name`. Raise InputError as `load_timm` does."""
    import timm
    from timm.data import resolve_model_data_config

    try:
        network: Any = timm.create_model(source, pretrained=weights is None)
    except Exception as error:
        raise _create_load_error(name, error) from error
    model = Model(name, network, convert_timm_config(resolve_model_data_config(network)))
    model = replace(model.replace_classes(_get_timm_classes(network)), returns_embedding=network.num_classes == 0)
    if weights is None:
        return model
    return _replace_network(
        model, *load_fine_tuned(lambda count: timm.create_model(source, num_classes=count), weights)
    )


def load_torchvision(name: str, weights: WeightsFile | None) -> Model:
    """Load torchvision's model `name`, with `weights`, or else with its published weights.

    Raises:
        InputError: `name` is unknown, the download failed, or the weights do not match the architecture.
    """
    from torchvision import models

    if name not in models.list_models(models):
        raise InputError(f"torchvision has no classifier {name!r}. Choose one such as resnet18 or mobilenet_v3_small.")
    published_weights = models.get_model_weights(name).DEFAULT
    preprocessing, format_1_preprocessing = _convert_transform(published_weights.transforms())
    architecture = f"torchvision/{name}"
    classes = tuple(published_weights.meta["categories"])
    if weights:
        if name in _TRANSFORM_INPUT_ARCHITECTURES:
            # torchvision sets transform_input whenever it loads its weights for fine-tuning, and a state dict does not
            # record that. The flag is equivalent to this mean and std, which leave the network as format 1 served it.
            preprocessing = replace(preprocessing, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        network, class_count = load_fine_tuned(partial(build_network, architecture), weights)
        model = Model(architecture, network, preprocessing, classes, format_1_preprocessing=format_1_preprocessing)
        return _replace_network(model, network, class_count)
    try:
        network = models.get_model(name, weights=published_weights)
    except Exception as error:
        raise _create_load_error(architecture, error) from error
    return Model(architecture, network, preprocessing, classes, format_1_preprocessing=format_1_preprocessing)


def _convert_transform(transform: Any) -> tuple[Preprocessing, Preprocessing]:
    """Return the preprocessing that equals torchvision's `transform`, and the one that format 1 derived from it."""
    side = transform.crop_size[0]
    resized_side = transform.resize_size[0]
    format_1_preprocessing = Preprocessing(
        (3, side, side), tuple(transform.mean), tuple(transform.std), side / resized_side, transform.interpolation.value
    )
    crop_fraction = compute_crop_fraction(side, resized_side)
    return replace(format_1_preprocessing, crop_fraction=crop_fraction), format_1_preprocessing


def _get_timm_classes(network: Any) -> ClassNames:
    """Return the names in the network's configuration, or else those of the ImageNet subset with its class count."""
    from timm.data import infer_imagenet_subset

    labels = network.pretrained_cfg.get("label_names")
    if isinstance(labels, dict):  # by index, with gaps
        labels = [labels.get(str(index), f"class {index}") for index in range(network.num_classes)]
    subset = infer_imagenet_subset(network)
    imagenet_classes = get_imagenet_classes(subset) if subset else ClassNames(())
    if not labels or not network.num_classes or tuple(labels) == imagenet_classes.wordnet_ids:
        return imagenet_classes
    return ClassNames(tuple(map(str, labels)), format_1_names=imagenet_classes.format_1_names or ())


def _replace_network(model: Model, network: nn.Module, class_count: int) -> Model:
    """Return `model` with a fine-tuned network. The class names stay only if their count is unchanged."""
    if class_count != len(model.classes):
        model = model.replace_classes(ClassNames(()))
    return replace(model, network=network, format_1_classes=(), returns_embedding=class_count == 0)


def _create_load_error(name: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot load {name}: {summarize_error(error)}.\nCheck the name and the network, or give --weights."
    )
