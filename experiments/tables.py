"""Renders the results as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

from experiments import paper
from experiments.cells import DATA_SETS, METHODS, UNTRAINED, Cell, Grid
from experiments.estimates import (
    ATTACKERS,
    ONE_SEND_ATTACKERS,
    compute_best_ssim,
    compute_link_seconds,
    compute_mean,
    compute_unpaced_mean,
    estimate_accuracy,
)
from experiments.results import Results


def render_tables(results: Results, grids: Mapping[str, Grid]) -> str:
    """Return the tables of the studies in `grids` as one Markdown document."""
    renderers = {
        "table": _render_table_4,
        "splits": _render_splits,
        "loss": _render_drop_rates,
        "noise": _render_noise,
        "combined": _render_combined,
    }
    parts = [render(results, grids[name]) for name, render in renderers.items() if name in grids]
    return "\n\n".join([_render_conditions(results), *parts]) + "\n"


def _render_conditions(results: Results) -> str:
    profile = results.profile
    epoch_limits = " and ".join(f"{profile.epochs[data]} on {name}" for data, name in DATA_SETS.items())
    machines = [", ".join(f"{key} {value}" for key, value in machine.items()) for machine in results.hardware]
    return "\n".join(
        [
            f"# The {profile.name} profile\n",
            *(
                ["- The digits and the demo model stand in for CIFAR: no figure means anything."]
                * (profile.name == "smoke")
            ),
            f"- Trials: {profile.trials} in Table 4, and {profile.sweep_trials} elsewhere.",
            f"- Images to train and validate on: {f'up to {profile.images:,}' if profile.images else 'all'}.",
            f"- Epochs: up to {epoch_limits}. † marks runs that this limit stopped.",
            "- Accuracy is in percent. Its 95% interval is over the trials or, with one, over the test images.",
            *(f"- Machine: {machine}." for machine in machines),
        ]
    )


def _render_table_4(results: Results, grid: Grid) -> str:
    def list_rows(data: str) -> Iterable[list[str]]:
        for method, row in grid.items():
            trials = row[data]
            paper_row = paper.TABLE_4[data].get(method)
            values = [None] * 5
            if method not in UNTRAINED:
                values = [compute_mean(results, trials, "epochs"), compute_unpaced_mean(results, trials, "seconds")]
                values += [compute_mean(results, trials, "paper_model_seconds"), compute_link_seconds(results, trials)]
                values.append(results[trials[0]]["wire_seconds"])
            values.append(compute_unpaced_mean(results, trials, "test_seconds"))
            yield [METHODS[method], _format_accuracy(results, trials), *map(_format_number, values)]
            if paper_row:
                figures = (*paper_row[1:4], None, None, paper_row.inference_seconds)
                yield [
                    "*in the paper*",
                    *(x and f"*{x}*" for x in map(_format_number, (100 * paper_row.accuracy, *figures))),
                ]

    header = [
        "",
        "accuracy",
        "epochs",
        "compute, s",
        "Eq. 11, s",
        "bytes sent, s",
        "measured in trial 0, s",
        "inference, s",
    ]
    return "\n\n".join(
        f"## Table 4: {name}\n\n{_render_markdown_table(header, list_rows(data))}" for data, name in DATA_SETS.items()
    )


def _render_splits(results: Results, grid: Grid) -> str:
    return "## Figure 7: splits\n\n" + _render_accuracies(results, grid, "{}", {})


def _render_drop_rates(results: Results, grid: Grid) -> str:
    columns = [("Original", grid["original"][0.0])]
    columns += [(f"SALT, trained at {rate:.0%}", trials) for rate, trials in grid["residual"].items()]
    rows = (
        [key, *(f"{compute_mean(results, trials, key.lower()):.2f}" for _, trials in columns)]
        for key in ("RMS", "spread")
    )
    return (
        f"## Figure 8: loss\n\n{_render_accuracies(results, grid, '{:.0%}', paper.LOSS_ACCURACY)}\n\n"
        f"## Figure 9: feature maps\n\n{_render_markdown_table(['', *(name for name, _ in columns)], rows)}"
    )


def _render_noise(results: Results, grid: Grid) -> str:
    noises = grid["original"]
    rows = [
        ["*in the paper*, with and without SALT", *(_format_paper_value(paper.NOISE_SSIM, noise) for noise in noises)]
    ]
    rows += [
        [
            f"{METHODS[method]}: {title}",
            *(f"{compute_best_ssim(results, trials, attackers):.2f}" for trials in row.values()),
        ]
        for method, row in grid.items()
        for title, attackers in (ONE_SEND_ATTACKERS if method in UNTRAINED else ATTACKERS).items()
    ]
    return (
        f"## Figure 11: SSIM\n\n{_render_markdown_table(['', *(f'σ = {noise:g}' for noise in noises)], rows)}\n\n"
        f"## Figure 12: accuracy under noise\n\n{_render_accuracies(results, grid, 'σ = {:g}', paper.NOISE_ACCURACY)}"
    )


def _render_combined(results: Results, grid: Grid) -> str:
    rows = (
        [METHODS[method], _format_accuracy(results, trials)]
        + [
            f"{compute_best_ssim(results, trials, attackers):.2f}" if trials[0].attacked else ""
            for attackers in ATTACKERS.values()
        ]
        for method, row in grid.items()
        for trials in row.values()
    )
    return "## All three conditions\n\n" + _render_markdown_table(
        ["", "accuracy", *(f"SSIM: {name}" for name in ATTACKERS)], rows
    )


def _render_accuracies(results: Results, grid: Grid, header: str, paper_values: Mapping[str, Mapping]) -> str:
    rows = []
    for method, row in grid.items():
        rows.append([METHODS[method], *(_format_accuracy(results, trials) for trials in row.values())])
        if method in paper_values:
            rows.append(["*in the paper*", *(_format_paper_value(paper_values[method], setting) for setting in row)])
    return _render_markdown_table(["", *map(header.format, grid["original"])], rows)


def _format_accuracy(results: Results, trials: Sequence[Cell]) -> str:
    estimate = estimate_accuracy(results, trials)
    marker = "†" if estimate.is_epoch_limited else ""
    return f"{100 * estimate.mean:.1f}{marker} ({100 * estimate.low:.1f}–{100 * estimate.high:.1f})"


def _format_paper_value(values: Mapping, setting: object) -> str:
    return f"*{values[setting]}*" if setting in values else ""


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}"


def _render_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:]])
