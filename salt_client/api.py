"""`train` and `audit`, whose results can render and save their reports."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.artifacts.serialization import load_adapter, save_adapter
from salt_client.auditing.result import AuditResult
from salt_client.inference.split_model import SplitModel
from salt_client.reporting.html import render_audit_report, render_training_report
from salt_client.reporting.summary import summarize_audit, summarize_training
from salt_client.training import pipeline
from salt_client.training.recipe import DEFAULT, Recipe
from salt_client.training.result import TrainingResult
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.data.loading import DataSource
from salt_common.utils.files import write_private_file
from salt_common.utils.progress import Progress, ignore_progress


class TrainingReport(TrainingResult):
    """A `TrainingResult` that can be summarized and saved."""

    def summary(self) -> dict[str, Any]:
        """Return the document that `salt-client train --json` prints."""
        return summarize_training(self)

    def save(self, directory: str | Path, *, overwrite: bool = False) -> None:
        """Write the adapter and its report.html to a directory that only its owner can read.

        Args:
            directory: The adapter directory to create.
            overwrite: Whether to replace an adapter that is already there.

        Raises:
            InputError: `directory` is not writable, or has content that may not be replaced.
        """
        save_adapter(self.adapter, directory, overwrite=overwrite, report=render_training_report(self))


class AuditReport(AuditResult):
    """An `AuditResult` that can be summarized and saved."""

    def summary(self) -> dict[str, Any]:
        """Return the document that `salt-client audit --json` prints."""
        return summarize_audit(self)

    def save(self, path: str | Path) -> None:
        """Write the report to `path` as HTML. Only its owner can read the file, because it shows test images."""
        write_private_file(Path(path), render_audit_report(self).encode(errors="replace"))


def train(
    model: SplitModel,
    data: DataSource = None,
    *,
    classes: Sequence[str] | None = None,
    recipe: Recipe = DEFAULT,
    init_adapter: SavedAdapter | str | Path | None = None,
    seed: int = 0,
    bandwidth: float = PAPER_BANDWIDTH,
    checkpoint: str | Path | None = None,
    resume: bool = True,
    progress: Progress = ignore_progress,
) -> TrainingReport:
    """Train an adapter for the drop rate and the noise of the model's channel.

    The validation split selects between the adapter and the readout only. The test split selects nothing.

    Args:
        model: The connected model.
        data: A directory of images, a .csv, .zip or .npz file, the name of a built-in data set, or a `Dataset`.
            The default is scikit-learn's digits.
        classes: The classes to use. The default is all classes of `data`.
        recipe: The hyperparameters.
        init_adapter: An adapter to continue from, or its directory. Its split, codec and defenses apply. `data` must
            have its earlier images too, which keep their splits. It may be from another version of the model.
        seed: The seed of all randomness except the privacy noise.
        bandwidth: The rate in Mbit/s that the latency report compares the link with.
        checkpoint: A file that is written after each epoch. Only one run at a time can use it.
        resume: Whether to continue from an existing `checkpoint`. If false, the run's first write replaces it.
        progress: A callback that receives the stage, its completed units and its total units.

    Returns:
        The adapter and its metrics. Nothing but `checkpoint` is written until you call `save`.

    Raises:
        InputError: An argument or the data set is invalid, or `checkpoint` is locked or is from another run.
        GradientVerificationError: The server's gradients do not match its logits.
        ServerError: The server rejected a call, or was unreachable for longer than the retry timeout.
    """
    if isinstance(init_adapter, str | os.PathLike):
        init_adapter = load_adapter(init_adapter)
    result = pipeline.train(
        model,
        data,
        classes=classes,
        recipe=recipe,
        init_adapter=init_adapter,
        seed=seed,
        bandwidth=bandwidth,
        checkpoint=checkpoint,
        resume=resume,
        progress=progress,
    )
    return TrainingReport(**vars(result))


def audit(
    model: SplitModel,
    data: DataSource,
    adapter: SavedAdapter,
    *,
    classes: Sequence[str] | None = None,
    attribute: str | Path | None = None,
    attacks: Sequence[str] | None = None,
    steps: int | None = None,
    send_weaker: bool = False,
    progress: Progress = ignore_progress,
) -> AuditReport:
    """Run every registered attack on the device, to measure what a server could learn from the features.

    The attackers train on the training split of `data`, and attack its test split. Only accuracy needs the server.

    Args:
        model: The connected model.
        data: The data set, in any form that `train` accepts.
        adapter: The adapter to audit, with the defenses that it was trained for.
        classes: The classes to use. The default is those that `data` and `adapter` have in common.
        attribute: A CSV file of image paths and attribute values, for property inference.
        attacks: The attacks to run beside `knows_adapter`, with no noise sweep. The default is all, and the sweep.
        steps: The number of training steps of each attacker. The default depends on the defenses.
        send_weaker: Whether the noise sweep may send features with less noise than the adapter's, to measure accuracy.
        progress: A callback that receives the stage, its completed units and its total units.

    Returns:
        The result of each attack, and the noise sweep.

    Raises:
        InputError: An argument is invalid, or `data` has fewer than two test images that `adapter` was not trained on.
        ServerError: The server rejected a call, or was unreachable for longer than the retry timeout.
    """
    from salt_client.auditing import runner  # loads scikit-learn and scikit-image, which `train` does not need

    result = runner.audit(
        model,
        data,
        adapter,
        classes=classes,
        attribute=attribute,
        attacks=attacks,
        steps=steps,
        send_weaker=send_weaker,
        progress=progress,
    )
    return AuditReport(**vars(result))
