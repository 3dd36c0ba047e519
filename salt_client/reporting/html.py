"""Renders the result of a training run or of an audit as one self-contained HTML page."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cache
from typing import Any

import jinja2
import numpy as np

from salt_client.auditing.result import AuditResult
from salt_client.reporting import tables, wording
from salt_client.reporting.confusion import build_confusion_table
from salt_client.reporting.thumbnails import Thumbnail, create_thumbnail
from salt_client.training.result import DropRatePoint, RateCurves, TrainingResult
from salt_common.utils import charts
from salt_common.utils.typing import Floats


def render_training_report(result: TrainingResult) -> str:
    """Return the HTML of report.html."""
    losses = {
        "training": [epoch.training_loss for epoch in result.history],
        "validation": [epoch.validation_loss for epoch in result.history],
    }
    accuracies = {"validation": [epoch.validation_accuracy for epoch in result.history]}
    return _render_template(
        "training.html.j2",
        result=result,
        loss_chart=charts.build_epoch_chart(losses),
        accuracy_chart=charts.build_epoch_chart(accuracies, is_percentage=True),
        drop_rate_chart=_build_drop_rate_chart(result.drop_rate_curve) if result.drop_rate_curve else None,
        size_chart=_build_size_chart(result.rate_curves) if result.rate_curves else None,
        confusion=build_confusion_table(result.confusion, result.adapter.classes),
        error_count=int(result.confusion.sum() - result.confusion.trace()),
        misclassifications=[(sample, create_thumbnail(sample.pixels)) for sample in result.misclassifications],
    )


def render_audit_report(result: AuditResult) -> str:
    """Return the HTML of audit.html."""
    trade_off = [(point.ssim, point.accuracy) for point in result.sweep if point.accuracy is not None]
    return _render_template(
        "audit.html.j2",
        result=result,
        originals=_create_thumbnails(result.originals),
        reconstructions=[_create_thumbnails(metrics.examples) for _, metrics in tables.list_reconstructions(result)],
        trade_off_chart=charts.build_trade_off_chart(trade_off),
    )


def _build_drop_rate_chart(curve: Sequence[DropRatePoint]) -> charts.Chart:
    accuracies = {
        wording.READOUT_ONLY: [point.untrained for point in curve],
        "adapted": [point.adapted for point in curve],
    }
    return charts.build_drop_rate_chart([point.drop_rate for point in curve], accuracies)


def _build_size_chart(curves: RateCurves) -> charts.Chart:
    series = wording.label_rate_curves(curves).items()
    return charts.build_logarithmic_chart({label: list(map(astuple, points)) for label, points in series})


def _create_thumbnails(images: Floats) -> list[Thumbnail]:
    """Convert channels-first images with values in [0, 1]."""
    return [create_thumbnail(np.rint(255 * image.transpose(1, 2, 0)).astype(np.uint8)) for image in images]


def _render_template(name: str, **variables: Any) -> str:
    return _create_environment().get_template(name).render(variables)


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("salt_client.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": "{:.1%}".format, "number": _format_number}
    environment.globals |= {"tables": tables, "wording": wording}
    return environment


def _format_number(value: float, decimals: int = 0) -> str:
    return f"{value:,.{decimals}f}"
