"""The data set, the settings and the child server of `salt-client demo`."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from salt_client.training.recipe import Recipe
from salt_common.data.dataset import Dataset, DataSplit, select_holdout_mask
from salt_common.data.loading import load_dataset
from salt_common.errors import ServerError

DROP_RATE = 0.5
LINK_MBPS = 5.0  # the demo model's features are so small that a faster link would add no visible latency
# The demo shows an adapter. Its head is most of a tiny model, so feature statistics would leave nothing to learn.
RECIPE = Recipe(name="demo", epochs=12, feature_statistics=False)


def create_demo_dataset() -> Dataset:
    """Return degraded copies of the digits that the demo model was not trained on."""
    digits = load_dataset(None)
    rng = np.random.default_rng(0)
    holdout = digits.train[select_holdout_mask(digits.train.labels, 0.5)]
    train, test = (DataSplit(_degrade_images(split.images, rng), split.labels) for split in (holdout, digits.test))
    return replace(digits, name="degraded digits", train=train, test=test)


def _degrade_images(images: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Apply a horizontal blur, halve the contrast, and add Gaussian noise."""
    padded = np.pad(images / 255, ((0, 0), (0, 0), (1, 1)))
    blurred = (padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]) / 3
    degraded = 0.25 + 0.5 * blurred + rng.normal(0, 0.03, blurred.shape)
    return np.rint(255 * degraded.clip(0, 1)).astype(np.uint8)


@contextmanager
def start_child_server(*options: str) -> Iterator[str]:
    """Run `salt-server serve` with `options` in a child process, and yield its loopback address.

    The server exits when the block ends, and also if this process is killed.

    Raises:
        ServerError: The server exited before it was ready.
    """
    command = [sys.executable, "-m", "salt_server", "serve", "--listen", "127.0.0.1:0", "--as-child", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            ready_line = process.stdout.readline()
            if not ready_line:
                raise ServerError("The server did not start. See its error above.")
            print(ready_line, end="", file=sys.stderr)
            yield ready_line.split()[-1]
        finally:
            process.terminate()
