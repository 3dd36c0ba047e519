"""Loads the models of a --config file, and loads the file again when it changes."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from salt_common.errors import InputError, SaltError, summarize_error
from salt_common.protocol.model_info import ModelVersion
from salt_server.file_watcher import FileSignature, get_file_signature
from salt_server.limits import CONFIG_POLL_SECONDS, GRAPH_TTL_SECONDS
from salt_server.model_config import ModelOptions, read_model_config
from salt_server.runtime.garbage_collection import collect_and_freeze
from salt_server.runtime.served_model import ServedModel, load_served_model

log = logging.getLogger(__name__)

# After a removal: once its open calls have finished, and once its cached graphs have expired.
_COLLECTION_DELAYS_SECONDS = (2.0, GRAPH_TTL_SECONDS + 5)


class _LoadedEntry(NamedTuple):
    options: ModelOptions
    file_signatures: list[FileSignature]
    model: ServedModel


class ModelRepository:
    """The loaded entries of a file. The constructor loads them all.

    Args:
        path: The TOML file. The directory of its path is also searched for the module of a `module:function`.
        defaults: As for `read_model_config`.

    Attributes:
        is_loading: Whether a changed file is being loaded.
        is_current: False if the file's last change was rejected.

    Raises:
        InputError: The file is invalid, or an entry cannot be served. The message names the entry.
    """

    def __init__(self, path: Path, defaults: ModelOptions) -> None:
        self.is_loading = False
        self.is_current = True
        self._path = path
        self._defaults = defaults
        self._entries: dict[ModelVersion, _LoadedEntry] = {}
        self._watched_signatures: dict[Path, FileSignature] = {}
        self._collection_times: list[float] = []
        sys.path.append(str(path.absolute().parent))
        self._entries = self._load_entries()

    @property
    def models(self) -> list[ServedModel]:
        """The models, in the order of the file."""
        return [entry.model for entry in self._entries.values()]

    def watch_file(self, stopped: threading.Event, publish: Callable[[list[ServedModel]], None]) -> None:
        """Until `stopped` is set, pass all models to `publish` after each valid change.

        A change is read once the files have been unchanged for one interval, so that a save in progress is not.
        """
        previous_signatures = self._watched_signatures
        while not stopped.wait(CONFIG_POLL_SECONDS):
            signatures = {path: get_file_signature(path) for path in self._watched_signatures}
            if signatures == previous_signatures != self._watched_signatures:
                self._reload_file(publish)
            previous_signatures = signatures
            if self._collection_times and self._collection_times[0] < time.monotonic():
                del self._collection_times[0]
                collect_and_freeze()  # a traced graph is a reference cycle, which holds the weights

    def _reload_file(self, publish: Callable[[list[ServedModel]], None]) -> None:
        previous_entries = self._entries
        self.is_loading = True
        try:
            self._entries = self._load_entries()
            publish(self.models)
        except Exception as error:
            self.is_current = False
            self._collection_times.insert(0, 0.0)  # frees the entries that were loaded before the invalid one
            log.error("The served models are unchanged. %s", error, exc_info=not isinstance(error, SaltError))
            return
        finally:
            self.is_loading = False
        self.is_current = True
        removed_versions = [version for version in previous_entries if version not in self._entries]
        fields = {"models": list(map(str, self._entries)), "removed": list(map(str, removed_versions))}
        log.info("Reloaded %s.", self._path, extra={"fields": fields})
        if any(self._entries.get(version) is not entry for version, entry in previous_entries.items()):
            self._collection_times = [time.monotonic() + delay for delay in _COLLECTION_DELAYS_SECONDS]

    def _load_entries(self) -> dict[ModelVersion, _LoadedEntry]:
        self._watched_signatures = {self._path: get_file_signature(self._path)}
        options_by_version = read_model_config(self._path, self._defaults)
        for options in options_by_version.values():  # so that weights that are still being copied are tried again
            self._watched_signatures |= {path: get_file_signature(path) for path in options.list_files()}
        return {version: self._load_entry(version, options) for version, options in options_by_version.items()}

    def _load_entry(self, version: ModelVersion, options: ModelOptions) -> _LoadedEntry:
        file_signatures = list(map(get_file_signature, options.list_files()))
        previous_entry = self._entries.get(version)
        if previous_entry and previous_entry.options == options:
            if previous_entry.file_signatures != file_signatures:
                log.warning("The files of %s changed, and are ignored until a restart. Add a new version.", version)
            return previous_entry
        log.info("Loading %s.", version)
        try:
            model = load_served_model(options, is_serving=self.is_loading)
        except Exception as error:
            reason = str(error) if isinstance(error, SaltError) else f"{summarize_error(error)}. Check its options."
            raise InputError(f"{self._path}, entry {version}: {reason}") from error
        if previous_entry and previous_entry.model.description.fingerprint != model.description.fingerprint:
            log.warning("%s has a new fingerprint, which its adapters may not match. Add a new version.", version)
        description = replace(model.description, model=version.name, version=version.version)
        return _LoadedEntry(options, file_signatures, replace(model, description=description))
