"""Provides the demo model, which is served when no model is named."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from salt_common.errors import InputError, SaltError, summarize_error
from salt_common.utils.files import lock_directory
from salt_common.utils.paths import create_temporary_cache, get_cache_directory
from salt_server.models.directory import read_model_directory
from salt_server.models.model import Model
from salt_server.models.pretraining import PretrainingConfig, pretrain

log = logging.getLogger(__name__)


def load_demo_model() -> Model:
    """Return the cached demo model, which is trained first if it is missing or damaged.

    It is trained on half of the digits' training images, so that a client has unseen ones to adapt on.
    """
    directory = get_cache_directory("models") / "demo-digits"
    with suppress(InputError):
        return read_model_directory(directory)
    try:
        return _rebuild_demo_model(directory)
    except (OSError, SaltError) as error:
        log.warning("Cannot write %s: %s. Using a temporary directory.", directory, summarize_error(error))
        return _rebuild_demo_model(create_temporary_cache(directory.parent) / directory.name)


def _rebuild_demo_model(directory: Path) -> Model:
    with lock_directory(directory.parent):
        with suppress(InputError):  # another process may have trained it while this one waited for the lock
            return read_model_directory(directory)
        if directory.exists():
            log.warning("%s is damaged, and is rebuilt. Its adapters may have to be trained again.", directory)
            shutil.rmtree(directory)
        log.info("Pretraining the demo model on handwritten digits.")
        pretrain(None, directory, PretrainingConfig(holdout_fraction=0.5))
        return read_model_directory(directory)
