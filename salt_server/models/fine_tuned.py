"""Builds a timm or torchvision architecture for weights in which fine-tuning has changed the classifier."""

import logging
import re
from collections.abc import Callable

from torch import nn

from salt_server.models.checkpoints import Weights
from salt_server.models.weights import WeightsFile, get_shapes, load_weights, select_weights

log = logging.getLogger(__name__)

# Inception's and GoogLeNet's, which run only in training. Fine-tuning often removes them or skips them.
_AUXILIARY_CLASSIFIERS = ("AuxLogits", "aux1", "aux2")


def load_fine_tuned(build_network: Callable[[int], nn.Module], file: WeightsFile) -> tuple[nn.Module, int]:
    """Return the network with the weights in `file`, and its class count, which is 0 if they have no classifier.

    Args:
        build_network: Returns the architecture for a class count.
        file: The checkpoint.

    Raises:
        InputError: The file is invalid, or the weights do not match the architecture.
    """
    template = build_network(2)
    weights = select_weights(file, template)
    classifier_key = _get_classifier_key(template)
    classifier = classifier_key.removesuffix(".weight")
    weights = _rename_wrapped_classifier(weights, template, classifier)
    if classifier_key in weights:
        class_count = len(weights[classifier_key])
        network = build_network(class_count)
    elif hasattr(template, "pretrained_cfg"):
        class_count = 0
        network = build_network(0)
    else:  # torchvision has no option to omit the classifier
        class_count = 0
        network = template
        parent, _, name = classifier.rpartition(".")
        setattr(network.get_submodule(parent), name, nn.Identity())
    load_weights(network, _remove_mismatched_auxiliaries(network, weights), file.path)
    if not class_count:
        log.warning("%s has no %s, so the model returns an embedding.", file.path, classifier_key)
    return network, class_count


def _get_classifier_key(network: nn.Module) -> str:
    """Return the key of the last weight matrix that has one row for each of the two classes of `network`."""
    keys = [
        key
        for key, tensor in network.state_dict().items()
        if key.endswith("weight") and tensor.ndim > 1 and len(tensor) == 2
    ]
    return keys[-1] if keys else "classifier.weight"


def _rename_wrapped_classifier(weights: Weights, network: nn.Module, classifier: str) -> Weights:
    """Rename a classifier that was put into or taken out of an `nn.Sequential` in which it is the only layer."""
    root = re.sub(r"(\.\d+)+$", "", classifier)
    model_keys = network.state_dict().keys()
    layers = {key.rpartition(".")[0] for key in weights if key.startswith(f"{root}.") and key not in model_keys}
    if f"{classifier}.weight" in weights or len(layers) != 1:
        return weights
    (layer,) = layers
    log.warning(
        "Using %s as %s, assuming that only dropout is beside it. Otherwise use --model module:function.",
        layer,
        classifier,
    )
    renamed_keys = {f"{layer}.{name}": f"{classifier}.{name}" for name in ("weight", "bias")}
    return {renamed_keys.get(key, key): tensor for key, tensor in weights.items()}


def _remove_mismatched_auxiliaries(network: nn.Module, weights: Weights) -> Weights:
    """Remove from `network` each auxiliary classifier that does not match, and return `weights` without it."""
    expected_shapes, actual_shapes = get_shapes(network, weights)
    mismatched_modules = {key.partition(".")[0] for key, _ in expected_shapes.items() ^ actual_shapes.items()}
    removed_modules = mismatched_modules.intersection(_AUXILIARY_CLASSIFIERS)
    for name in removed_modules:
        setattr(network, name, None)
    return {key: tensor for key, tensor in weights.items() if key.partition(".")[0] not in removed_modules}
