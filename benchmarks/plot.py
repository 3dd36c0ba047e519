"""Plots the benchmarks' results as the images in docs/."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

SALT_COLOR = "#0b6e99"
PEER_COLOR = "#c9782b"
REFERENCE_COLOR = "#9aa3ab"
_LOCAL_LABEL = "no link: one process"


def plot_speed() -> None:
    """Plot each contender's training throughput, with and without bf16."""
    figure, all_axes = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained", gridspec_kw={"wspace": 0.06})
    titles = {"speed": "80 Mbit/s, without bf16", "speed-bf16": "80 Mbit/s, with bf16"}
    for axes, (file_name, title) in zip(all_axes, titles.items(), strict=True):
        results = _read_results(file_name)["headline"]
        rates = {name: result["throughput"]["samples_per_second"] for name, result in results.items()}
        rates[_LOCAL_LABEL] = max(rates.pop(name) for name in list(rates) if name.startswith("one process"))
        rates = dict(sorted(rates.items(), key=lambda item: -item[1]))
        bars = axes.barh(list(rates), list(rates.values()), color=list(map(_select_color, rates)), height=0.65)
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates.values()], padding=3)
        axes.set(xlabel="training samples a second", xmargin=0.14)
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
        _style_axes(axes, title)
    figure.savefig("docs/speed.png", dpi=110)


def plot_datagrams() -> None:
    """Plot a prediction's latency and accuracy against the packet drop rate."""
    results = _read_results("datagrams")
    by_rate = {100 * float(name.split()[1]): result for name, result in results.items() if name.startswith("loss")}
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.4), layout="constrained", gridspec_kw={"wspace": 0.06})

    def plot_line(axes: plt.Axes, series: str, key: str, scale: float, **style: str) -> None:
        points = [(rate, scale * result[series][key]) for rate, result in by_rate.items() if series in result]
        axes.plot(*zip(*points, strict=True), marker="o", **style)

    for name, color in (("gRPC", PEER_COLOR), ("datagrams", SALT_COLOR)):
        plot_line(left, name, "p99_ms", 1, color=color, label=f"{name}, p99")
        plot_line(left, name, "p50_ms", 1, color=color, label=f"{name}, p50", linestyle=":")
    plot_line(right, "shim", "elements", 100, color=REFERENCE_COLOR, label="simulated element drops")
    plot_line(right, "shim", "packets", 100, color=REFERENCE_COLOR, label="simulated packet drops", linestyle=":")
    plot_line(right, "datagrams", "accuracy", 100, color=SALT_COLOR, label="datagrams")
    left.set(yscale="log", ylabel="milliseconds")
    left.yaxis.set_major_formatter("{x:,.0f}")
    right.set(ylabel="% correct, of answered requests", ymargin=0.5)
    for axes, title in ((left, "Latency of one prediction"), (right, "Accuracy")):
        axes.set(xlabel="% of packets dropped, each way", xticks=list(by_rate))
        axes.legend(frameon=False)
        _style_axes(axes, title)
    figure.savefig("docs/datagrams.png", dpi=110)


def _read_results(name: str) -> dict:
    return json.loads(Path(f"benchmarks/results/{name}.json").read_text())


def _select_color(contender: str) -> str:
    if contender == _LOCAL_LABEL:
        return REFERENCE_COLOR
    return SALT_COLOR if "SALT" in contender else PEER_COLOR


def _style_axes(axes: plt.Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    plot_speed()
    plot_datagrams()
