"""Renders an audit's result as text and as an SVG plot."""

import os
from html import escape
from itertools import cycle
from pathlib import Path

from salt_common.errors import InputError
from salt_common.utils import charts, console
from salt_server.auditing.result import AGREEMENT_LEVELS, AuditResult, ExtractionCurve

_QUOTA_LEVEL = 0.95

_PLOT_LEFT = 64
_PLOT_TOP = 48
_PLOT_WIDTH = 480
_PLOT_HEIGHT = 300
_LEGEND_WIDTH = 290
_COLORS = {"logits": "#2563d7", "gradients": "#be500a"}
_DASH_PATTERNS = ("7 4", "2 3", "10 3 2 3")


def print_result(result: AuditResult) -> None:
    """Print the tables of `result`, and the quotas that follow from them."""
    print(console.escape_control_characters(_format_title(result)))
    print(
        f"\nAgreement of a copy on {result.test_images:,} test images, by queries. "
        f"A constant answer has {result.majority_agreement:.1%}.\n"
    )
    console.print_table(
        ("copied from", *(f"{count:,}" for count in result.curves[0].agreement)),
        ((curve.label, *(f"{value:.1%}" for value in curve.agreement.values())) for curve in result.curves),
    )
    print("\nQueries to reach an agreement, and the accuracy of an honest device's readout.\n")
    console.print_table(
        ("copied from", *(f"{level:.0%}" for level in AGREEMENT_LEVELS), "readout"),
        (
            (
                curve.label,
                *(_format_query_count(curve, level) for level in AGREEMENT_LEVELS),
                "" if curve.readout_accuracy is None else f"{curve.readout_accuracy:.1%}",
            )
            for curve in result.curves
        ),
    )
    print(f"\nChanged predictions of {result.perturbed_images:,} images, by the perturbation's relative norm.\n")
    console.print_table(
        ("perturbation", *(f"{norm:.0%}" for norm in next(iter(result.perturbation.values())))),
        ((name, *(f"{value:.1%}" for value in values.values())) for name, values in result.perturbation.items()),
    )
    print()
    for curve in result.curves:
        if not curve.defense:
            print(_describe_quota(curve))


def check_plot_path(path: Path) -> None:
    """Raise InputError unless `path` names an SVG file that can be written."""
    if path.suffix.lower() != ".svg" or path.is_dir():
        raise InputError(f"--out must name an .svg file, got {path}.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: {path.parent} is not a writable directory. Choose another --out.")


def render_plot(result: AuditResult) -> str:
    """Return an SVG document that plots each curve's agreement against its queries."""
    chart = charts.build_logarithmic_chart({curve.label: list(curve.agreement.items()) for curve in result.curves})
    right = _PLOT_LEFT + _PLOT_WIDTH
    bottom = _PLOT_TOP + _PLOT_HEIGHT
    elements = [
        '<rect width="100%" height="100%" fill="white"/>',
        _render_text(_PLOT_LEFT, 24, f"Agreement of a copy with {_format_title(result)}", "start"),
        _render_text(_PLOT_LEFT + _PLOT_WIDTH / 2, bottom + 40, "queries", "middle"),
    ]
    for value, label in chart.y.ticks.items():
        y = bottom - _PLOT_HEIGHT * chart.y.compute_position(value) / 100
        elements.append(f'<path d="M{_PLOT_LEFT} {y:.1f}H{right}" stroke="#e0e4ea"/>')
        elements.append(_render_text(_PLOT_LEFT - 8, y + 4, label, "end"))
    for value, label in chart.x.ticks.items():
        x = _PLOT_LEFT + _PLOT_WIDTH * chart.x.compute_position(value) / 100
        elements.append(f'<path d="M{x:.1f} {_PLOT_TOP}V{bottom}" stroke="#e0e4ea"/>')
        elements.append(_render_text(x, bottom + 20, label, "middle"))
    dash_patterns = cycle(_DASH_PATTERNS)
    for index, curve in enumerate(result.curves):
        points = " ".join(
            f"{_PLOT_LEFT + _PLOT_WIDTH * point.x / 100:.1f},{_PLOT_TOP + _PLOT_HEIGHT * point.y / 100:.1f}"
            for point in chart.lines[curve.label]
        )
        color = _COLORS.get(curve.attack, "#5a6475")
        dashes = next(dash_patterns) if curve.defense else "none"
        style = f'fill="none" stroke="{color}" stroke-width="2" stroke-dasharray="{dashes}"'
        legend_y = _PLOT_TOP + 10 + 22 * index
        elements.append(f'<polyline points="{points}" {style}/>')
        elements.append(f'<path d="M{right + 16} {legend_y}h32" {style}/>')
        elements.append(_render_text(right + 56, legend_y + 4, curve.label, "start"))
    size = f'width="{right + _LEGEND_WIDTH}" height="{bottom + 56}"'
    root = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([root, *elements, "</svg>\n"])


def _format_title(result: AuditResult) -> str:
    return f"{result.model}, split at {result.split}"


def _format_query_count(curve: ExtractionCurve, level: float) -> str:
    count = curve.estimate_query_count(level)
    if count is None:
        return f"> {max(curve.agreement):,}"
    return f"≤ {count:,}" if count == min(curve.agreement) else f"{count:,}"


def _describe_quota(curve: ExtractionCurve) -> str:
    count = curve.estimate_query_count(_QUOTA_LEVEL)
    if count is None:
        return (
            f"With --scope {curve.scope}, {max(curve.agreement):,} samples did not give a copy with "
            f"{_QUOTA_LEVEL:.0%} agreement. Raise --queries to justify a larger quota."
        )
    return (
        f"With --scope {curve.scope}, {count:,} samples give a copy with {_QUOTA_LEVEL:.0%} agreement. "
        f"To delay that by D days, set --daily-quota below {count:,} / D."
    )


def _render_text(x: float, y: float, text: str, anchor: str) -> str:
    content = escape(console.escape_control_characters(text))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="#1b2230">{content}</text>'
