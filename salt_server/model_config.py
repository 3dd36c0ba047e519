"""Reads the TOML file of `serve --config`, which lists the models and versions to serve."""

import difflib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from salt_common.errors import InputError, summarize_error
from salt_common.protocol.model_info import ModelVersion
from salt_common.utils.formats import check_format
from salt_common.utils.input_files import read_text_file
from salt_server.config import ServerConfig
from salt_server.limits import LOGIT_STEP_RANGE

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1

_NAME_PATTERN = re.compile(r"\w[\w.+-]{0,63}")
SHARED_KEYS = ("device", "fp32", "int8", "top_logits", "logit_step", "one_bit_gradients")
"""The keys whose option of `serve` sets the default of every entry."""

_PATH_KEYS = ("weights", "class_names", "preprocessing")


@dataclass(frozen=True)
class ModelOptions:
    """The options of `salt-server serve` that apply to one model. They are also the keys of an entry."""

    model: str | None = None
    split: str | None = None
    weights: Path | None = None
    weights_entry: str | None = None
    class_names: Path | None = None
    preprocessing: Path | None = None
    device: str | None = None
    fp32: bool = False
    int8: bool = False
    top_logits: int | None = None
    logit_step: float | None = None
    one_bit_gradients: bool = False

    def __post_init__(self) -> None:
        if self.fp32 and self.int8:
            raise InputError("fp32 and int8 are mutually exclusive. Set only one of them.")
        if self.top_logits is not None and (type(self.top_logits) is not int or self.top_logits < 1):
            raise InputError(f"top_logits must be an integer of at least 1, got {self.top_logits!r}.")
        low, high = LOGIT_STEP_RANGE
        step = self.logit_step
        if step is not None and (type(step) not in (int, float) or not low <= step <= high):
            raise InputError(f"logit_step must be a number in [{low:g}, {high:g}], got {step!r}.")

    def list_files(self) -> list[Path]:
        """Return the local files and directories that the model is loaded from. They need not exist."""
        paths = [getattr(self, key) for key in _PATH_KEYS if getattr(self, key)]
        if self.model and Path(self.model).is_absolute():
            paths.append(Path(self.model))
        return [file for path in paths for file in (path, *sorted(path.glob("*")))]


_ENTRY_KEYS = ("name", "version", *(field.name for field in fields(ModelOptions)))


def read_model_config(path: Path, defaults: ModelOptions) -> dict[ModelVersion, ModelOptions]:
    """Return the entries of the file, in order. Relative paths start at the file's directory.

    Args:
        path: The TOML file.
        defaults: The values of the keys that an entry omits.

    Raises:
        InputError: The file is unreadable or invalid. The message names the entry.
    """
    document = _read_document(path)
    check_format({"format": FORMAT_VERSION} | document, FORMAT_VERSION, path)
    tables = document.get("models")
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} lists no models. Start each entry with the line [[models]], and give it a name.")
    if unknown_keys := document.keys() - {"format", "models"}:
        raise InputError(
            f"{path} has the key {min(unknown_keys)!r} outside [[models]]. Move it into an entry, or to the command."
        )
    entries: dict[ModelVersion, ModelOptions] = {}
    for number, table in enumerate(tables, start=1):
        try:
            version, options = _parse_entry(table, path.absolute().parent, defaults)
            if version in entries:
                raise InputError(f"{version} is listed twice. Give each entry of a name its own version.")
        except InputError as error:
            label = ":".join(str(table[key])[:64] for key in ("name", "version") if key in table)
            raise InputError(f"{path}, entry {number} ({label or 'unnamed'}): {error}") from error
        entries[version] = options
    return entries


def _read_document(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text_file(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {summarize_error(error)}.\nCorrect it, with straight quotes and plain spaces."
        ) from error


def _parse_entry(
    table: Mapping[str, Any], directory: Path, defaults: ModelOptions
) -> tuple[ModelVersion, ModelOptions]:
    values = {key.replace("-", "_"): _parse_value(key.replace("-", "_"), value) for key, value in table.items()}
    if len(values) < len(table):
        raise InputError("a key is given both with a hyphen and with an underscore. Remove one.")
    if "name" not in values:
        raise InputError('name is missing. Add a line such as name = "birds".')
    version = ModelVersion(values.pop("name"), values.pop("version", "1"))
    for key in values.keys() & _PATH_KEYS:
        values[key] = _resolve_path(values[key], directory)
    if source := values.get("model"):
        model_directory = _resolve_path(source, directory)
        is_library_or_factory = re.match(r"(timm|torchvision|hf)/|[\w.]+:\w+$", source)
        if model_directory.is_dir() or not is_library_or_factory:
            values["model"] = str(model_directory)
    return version, replace(defaults, **values)


def _resolve_path(text: str, directory: Path) -> Path:
    return directory / os.path.expanduser(text)  # noqa: PTH111, since `Path.expanduser` raises for an unknown user


def _parse_value(key: str, value: Any) -> Any:
    if key in {field.name for field in fields(ServerConfig)}:
        raise InputError(f"{key} applies to the whole server. Pass --{key.replace('_', '-')} to serve instead.")
    if key not in _ENTRY_KEYS:
        suggestions = difflib.get_close_matches(key.lower(), _ENTRY_KEYS, n=1) or _ENTRY_KEYS
        raise InputError(f"the key {key[:64]!r} is unknown. Use {', '.join(suggestions)}.")
    if key in ("top_logits", "logit_step"):
        return value  # ModelOptions validates it
    if key in ("fp32", "int8", "one_bit_gradients"):
        if not isinstance(value, bool):
            raise InputError(f"{key} must be true or false, without quotes, got {value!r}.")
        return value
    if key in ("version", "split") and type(value) is int:
        value = str(value)
    if not isinstance(value, str) or not value or not value.isprintable():
        raise InputError(f"{key} must be one line of text in quotes, got {value!r}.")
    if key in ("name", "version") and not _NAME_PATTERN.fullmatch(value):
        raise InputError(
            f"{key} is {value[:80]!r}. Use up to 64 letters, digits, dots, hyphens and underscores, with no spaces."
        )
    return value
