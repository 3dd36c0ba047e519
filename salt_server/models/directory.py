"""Reads and writes a model directory: config.json and model.safetensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import safetensors.torch
from pydantic import BeforeValidator, StrictFloat, StrictInt

from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_common.utils.documents import dump_document, parse_document
from salt_common.utils.files import write_directory_atomically
from salt_common.utils.formats import check_format, encode_json, read_json
from salt_server.models.architectures import build_network
from salt_server.models.model import Model
from salt_server.models.weights import WeightsFile, load_weights, select_weights

FORMAT = 1
CONFIG_FILE_NAME = "config.json"
_WEIGHTS_FILE_NAME = "model.safetensors"


@dataclass(frozen=True, kw_only=True)
class _ConfigSchema:
    """The keys of config.json. Other keys are ignored, and `Preprocessing` checks the ranges of its values."""

    format: int
    architecture: str
    input_size: tuple[StrictInt, ...]
    mean: tuple[StrictFloat, ...]
    std: tuple[StrictFloat, ...]
    crop: StrictFloat = Preprocessing.crop_fraction
    interpolation: str = Preprocessing.interpolation
    crop_mode: str = Preprocessing.crop_mode
    classes: tuple[Annotated[str, BeforeValidator(str)], ...]  # a class may be named by a JSON number


def read_model_directory(directory: Path) -> Model:
    """Load the model in `directory`, which also gives the model its name.

    Raises:
        InputError: A file is missing or invalid, or the weights do not match the architecture.
    """
    config_path = directory / CONFIG_FILE_NAME
    weights_path = directory / _WEIGHTS_FILE_NAME
    if not config_path.is_file():
        raise InputError(
            f"{directory} has no {CONFIG_FILE_NAME}, so it is not a model directory. "
            "Create one with salt-server pretrain."
        )
    document = read_json(config_path)
    check_format(document, FORMAT, config_path)
    try:
        config = parse_document(_ConfigSchema, document)
    except InputError as error:
        raise InputError(f"{config_path} is not valid ({error}). Correct it as docs/models.md shows.") from error
    # Not from `config`, which converts integers to floats: the fingerprint of format 1 hashes 0 and 0.0 differently.
    preprocessing = Preprocessing.from_settings(document)
    network = build_network(config.architecture, len(config.classes))
    load_weights(network, select_weights(WeightsFile(weights_path), network), weights_path)
    return Model(directory.resolve().name, network, preprocessing, config.classes)


def write_model_directory(directory: Path, model: Model, architecture: str) -> None:
    """Atomically write `model` to a new or empty `directory`. `architecture` is its name for `build_network`."""
    settings = model.preprocessing.to_settings()
    config = _ConfigSchema(format=FORMAT, architecture=architecture, classes=model.classes, **settings)
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.network.state_dict().items()}
    files = {CONFIG_FILE_NAME: encode_json(dump_document(config)), _WEIGHTS_FILE_NAME: safetensors.torch.save(weights)}
    write_directory_atomically(directory, files)
