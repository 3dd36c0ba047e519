"""Plots the results as figures, numbered as in the paper."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from experiments import paper
from experiments.cells import DATA_SETS, METHODS, UNTRAINED, Cell, Grid
from experiments.estimates import (
    ONE_SEND_ATTACKERS,
    compute_best_ssim,
    compute_link_seconds,
    compute_mean,
    compute_unpaced_mean,
    estimate_accuracy,
)
from experiments.results import Results
from experiments.strips import decode_strip

_COLORS = dict(zip(METHODS, ("#777777", "#d55e00", "#e69f00", "#56b4e9", "#0072b2", "#cc79a7", "#009e73"), strict=True))
NumberedFigures = Iterator[tuple[int, Figure]]


def write_figures(results: Results, grids: Mapping[str, Grid], directory: Path) -> None:
    """Write the figures of the studies in `grids` to `directory`, as PNG files."""
    for name, figures in {
        "table": _plot_costs,
        "splits": _plot_splits,
        "loss": _plot_drop_rates,
        "noise": _plot_noise,
    }.items():
        for number, figure in figures(results, grids[name]) if name in grids else ():
            figure.savefig(directory / f"figure-{number}.png", dpi=100, bbox_inches="tight")


def _plot_costs(results: Results, grid: Grid) -> NumberedFigures:
    for number, (data, name) in enumerate(DATA_SETS.items(), start=5):
        axes = _create_axes(f"{name}: accuracy against training time", "seconds of computing and of an 80 Mbit/s link")
        for method, row in grid.items():
            trials = row[data]
            color = _COLORS[method]
            paper_row = paper.TABLE_4[data].get(method)
            if method in UNTRAINED:
                axes.axhline(
                    100 * estimate_accuracy(results, trials).mean, color=color, linestyle="--", label=METHODS[method]
                )
                continue
            seconds = compute_unpaced_mean(results, trials, "seconds") + compute_link_seconds(results, trials)
            _plot_estimates(axes, results, method, {seconds: trials})
            if paper_row:
                seconds = paper_row.compute_seconds + paper_row.communication_seconds
                axes.plot(seconds, 100 * paper_row.accuracy, "D", color=color, fillstyle="none")
        axes.plot([], [], "D", color="black", fillstyle="none", label="in the paper")
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,g}", minor_locator=NullLocator())
        yield number, _add_legend(axes)


def _plot_splits(results: Results, grid: Grid) -> NumberedFigures:
    yield 7, _plot_accuracies(results, grid, "Accuracy at each split", "")


def _plot_drop_rates(results: Results, grid: Grid) -> NumberedFigures:
    yield 8, _plot_accuracies(results, grid, "Accuracy under drops", "drop rate, each way")
    rows = {"Original": grid["original"][0.0]}
    rows |= {f"SALT, trained\nat {rate:.0%} drops": trials for rate, trials in grid["residual"].items()}
    maps = {name: [results[trials[0]]["maps"]] for name, trials in rows.items()}
    yield 9, _plot_strips(maps, ["Channel 16 of four test images, before drops"], 4.4)


def _plot_noise(results: Results, grid: Grid) -> NumberedFigures:
    shown_noises = [noise for noise in grid["original"] if noise % 0.5 == 0]
    reconstructions = {
        f"{METHODS[method]}:\n{title}": [results[row[noise][0]]["rebuilt"][attacker] for noise in shown_noises]
        for attacker, title in (("paper", "the paper's attacker"), ("strongest", "strongest on all transmissions"))
        for method, row in grid.items()
    }
    yield 10, _plot_strips(reconstructions, [f"σ = {noise:g}" for noise in shown_noises], 2.6)

    axes = _create_axes("Similarity of reconstructions", "σ", "SSIM")
    for method, row in grid.items():
        for (title, attackers), style in zip(ONE_SEND_ATTACKERS.items(), (":", "-"), strict=True):
            values = [compute_best_ssim(results, trials, attackers) for trials in row.values()]
            axes.plot(list(row), values, style, marker="o", color=_COLORS[method], label=f"{METHODS[method]}: {title}")
    floor = compute_mean(results, grid["original"][0.0], "floor_ssim")
    axes.axhline(floor, color="black", linewidth=0.8, label="guessing the mean image")
    yield 11, _add_legend(axes)
    yield 12, _plot_accuracies(results, grid, "Accuracy under noise, on all classes", "σ")


def _plot_accuracies(results: Results, grid: Grid, title: str, setting: str) -> Figure:
    axes = _create_axes(title, setting)
    for method, row in grid.items():
        _plot_estimates(axes, results, method, row)
    if setting:
        axes.set_xticks(list(grid["original"]))
    return _add_legend(axes)


def _plot_estimates(axes: Axes, results: Results, method: str, row: Mapping[str | float, Sequence[Cell]]) -> None:
    estimates = [estimate_accuracy(results, trials) for trials in row.values()]
    center, low, high = 100 * np.array([(estimate.mean, estimate.low, estimate.high) for estimate in estimates]).T
    label = METHODS[method] + " †" * any(estimate.is_epoch_limited for estimate in estimates)
    style = {"fmt": "o-" if len(row) > 1 else "o", "capsize": 3, "color": _COLORS[method], "label": label}
    axes.errorbar(list(row), center, np.abs([center - low, high - center]), **style)


def _create_axes(title: str, x_label: str, y_label: str = "test accuracy, %") -> Axes:
    axes = Figure((8.6, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    return axes


def _add_legend(axes: Axes) -> Figure:
    if any("†" in label for label in axes.get_legend_handles_labels()[1]):
        axes.errorbar([], [], fmt=" ", label="† stopped at the epoch limit")
    axes.figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return axes.figure


def _plot_strips(rows: Mapping[str, Sequence[str]], titles: Sequence[str], inches: float) -> Figure:
    """Plot a grid of four-image strips, each `inches` wide."""
    figure = Figure((1.6 + inches * len(titles), 0.4 + (inches / 4 + 0.08) * len(rows)), layout="constrained")
    table = figure.subplots(len(rows), len(titles), squeeze=False)
    for line, (name, strips) in zip(table, rows.items(), strict=True):
        line[0].set_ylabel(name, rotation=0, ha="right", va="center")
        for axes, strip in zip(line, map(decode_strip, strips), strict=True):
            axes.imshow(strip, interpolation="nearest")
            axes.vlines(np.arange(len(strip), strip.shape[1], len(strip)) - 0.5, -0.5, len(strip) - 0.5, color="white")
            axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, title in zip(table[0], titles, strict=True):
        axes.set_title(title, fontsize=10)
    return figure
