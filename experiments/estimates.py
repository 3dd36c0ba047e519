"""Aggregates the raw results of several trials."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from experiments.cells import Cell
from experiments.results import Results
from salt_client.evaluation.accuracy import compute_wilson_interval
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH, compute_transfer_seconds

# The attacks that the results record. The tables are means over all images, so they omit "most_transmitted".
SINGLE_TRANSMISSION_ATTACKS = ("paper", "knows_noise", "knows_adapter", "unsplit")
RECORDED_ATTACKS = (*SINGLE_TRANSMISSION_ATTACKS, "averaging", "subtracting")
ONE_SEND_ATTACKERS = {"the paper's attacker": ("paper",), "strongest on one send": SINGLE_TRANSMISSION_ATTACKS}
ATTACKERS = ONE_SEND_ATTACKERS | {"strongest on the whole run": RECORDED_ATTACKS}


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval: Student's over the trials or, for one trial, Wilson's over the test images."""

    mean: float
    low: float
    high: float
    is_epoch_limited: bool


def compute_mean(results: Results, trials: Sequence[Cell], key: str) -> float:
    """Return the mean of one recorded value over the trials."""
    return float(np.mean([results[cell][key] for cell in trials]))


def estimate_accuracy(results: Results, trials: Sequence[Cell]) -> Estimate:
    """Return the mean test accuracy of the trials, with its interval."""
    center = compute_mean(results, trials, "accuracy")
    is_epoch_limited = any(results[cell].get("capped") for cell in trials)
    if len(trials) == 1:
        return Estimate(center, *compute_wilson_interval(center, results[trials[0]]["test_images"]), is_epoch_limited)
    half_width = stats.t.ppf(0.975, len(trials) - 1) * stats.sem([results[cell]["accuracy"] for cell in trials])
    return Estimate(center, max(center - half_width, 0), min(center + half_width, 1), is_epoch_limited)


def compute_best_ssim(results: Results, trials: Sequence[Cell], attackers: Sequence[str]) -> float:
    """Return the highest mean SSIM among `attackers`."""
    trial_scores = [results[cell]["ssim"] for cell in trials]
    return max(
        float(np.mean([scores[name] for scores in trial_scores])) for name in attackers if name in trial_scores[0]
    )


def compute_unpaced_mean(results: Results, trials: Sequence[Cell], key: str) -> float:
    """Return the mean of a time over the trials that did not wait for a link."""
    return compute_mean(results, [cell for cell in trials if not cell.paced], key)


def compute_link_seconds(results: Results, trials: Sequence[Cell]) -> float:
    """Return the time that the paper's bandwidth model gives for the bytes that were sent."""
    return compute_transfer_seconds(
        compute_mean(results, trials, "bytes_up") + compute_mean(results, trials, "bytes_down"), PAPER_BANDWIDTH
    )
