"""Loads a repository of the Hugging Face Hub, or a directory that timm or transformers saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from salt_common.errors import InputError, summarize_error
from salt_common.utils.formats import read_json
from salt_server.models.directory import CONFIG_FILE_NAME
from salt_server.models.model import Model
from salt_server.models.pretrained import load_timm_source
from salt_server.models.transformers_models import load_transformers_model
from salt_server.models.weights import WeightsFile


def is_library_directory(directory: Path) -> bool:
    """Return whether timm or transformers saved `directory`. Raise InputError if its config.json is invalid."""
    config_path = directory / CONFIG_FILE_NAME
    if not config_path.is_file():
        return False
    config = read_json(config_path)
    return "format" not in config and (_is_timm_config(config) or "model_type" in config)


def load_library_directory(directory: Path, weights: WeightsFile | None, *, requires_preprocessing: bool) -> Model:
    """Load a directory for which `is_library_directory` is true. The arguments are `load_transformers_model`'s."""
    directory = directory.resolve()
    if _is_timm_config(read_json(directory / CONFIG_FILE_NAME)):
        return load_timm_source(directory.name, f"local-dir:{directory}", weights)
    return load_transformers_model(
        directory.name, str(directory), weights, requires_preprocessing=requires_preprocessing
    )


def load_repository(repository: str, weights: WeightsFile | None, *, requires_preprocessing: bool) -> Model:
    """Download and load `repository`, which is OWNER/NAME. The other arguments are `load_transformers_model`'s."""
    from huggingface_hub import hf_hub_download

    name = f"hf/{repository}"
    try:
        config_path = Path(hf_hub_download(repository, CONFIG_FILE_NAME))
    except Exception as error:  # the exception types depend on the HTTP library
        raise InputError(
            f"Cannot download {name}: {summarize_error(error)}.\nCheck the network, and the name: hf/OWNER/NAME."
        ) from error
    if _is_timm_config(read_json(config_path)):
        return load_timm_source(name, f"hf-hub:{repository}", weights)
    return load_transformers_model(name, repository, weights, requires_preprocessing=requires_preprocessing)


def _is_timm_config(config: Mapping[str, Any]) -> bool:
    return "architecture" in config and ("pretrained_cfg" in config or "crop_pct" in config)
