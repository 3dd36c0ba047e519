"""The HTML training report, and its charts, confusion table and thumbnails."""

import base64
import io
import math
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.channel import Channel
from salt_client.evaluation.comparison import Comparison
from salt_client.evaluation.latency import STAGES, Latency
from salt_client.remote.readout import SubsetReadout
from salt_client.reporting.confusion import MAX_CLASSES, build_confusion_table
from salt_client.reporting.html import render_training_report
from salt_client.reporting.thumbnails import create_thumbnail
from salt_client.training.result import (
    Accuracy,
    DropRatePoint,
    EpochMetrics,
    Misclassification,
    TrainingResult,
    TrainingStats,
)
from salt_common.codecs.base import Codec
from salt_common.data.preprocessing import Preprocessing
from salt_common.protocol.model_info import ModelInfo
from salt_common.utils.charts import build_epoch_chart

MARKUP = "\"'></title></svg><script>document.write('<hr>')</script><marquee onstart=x>&amp;{{ 7 * 7 }}"
LATENCY = Latency(
    stages={stage: {"p50": 0.004 * index, "p95": 0.006 * index} for index, stage in enumerate(STAGES)},
    batch_size=32,
    steps=120,
    bandwidth=80.0,
    emulated_rate=None,
    bytes_up=80_000,
    bytes_down=40_000,
    paper_model_seconds=0.2097,
    payload_model_seconds=0.012,
    measured_seconds=0.0126,
    ratio=1.05,
    round_trip_seconds=0.0006,
    estimated_mbps=79.0,
    mbps_interval=(78.0, 80.0),
    probe_bytes=4_000_000,
    agrees=True,
    paper_model_total_seconds=25.16,
    payload_model_total_seconds=1.44,
    measured_total_seconds=1.51,
)


def create_result(classes=("cat", "dog"), text="pets", **changes):
    """Return a result that has `text` in every field that a user or a server controls."""
    class_count = len(classes)
    confusion = 40 * np.eye(class_count, class_count + 1, dtype=np.int64)
    confusion[0, 1] = 7
    model = ModelInfo("f", text, text, classes, Preprocessing(), (8, 4, 4), 1.0, 64, "0" * 64)
    result = TrainingResult(
        adapter=SavedAdapter(
            model, model.preprocessing, classes, SubsetReadout.identity(classes), Channel(0.25), Codec(), b""
        ),
        recipe="default",
        data=text,
        images={"train": 1200, "validation": 150, "test": 100},
        warnings=(text,),
        accuracy=Accuracy(0.5, 0.7, 0.9, 0.875, 0.6),
        comparison=Comparison(24, 4),
        calibration_error=0.031,
        unknown_fraction=0.02,
        decision="The adapter was kept.",
        training=TrainingStats(3840, 12.0, 3, 9_600_000, 4_800_000),
        latency=LATENCY,
        history=(EpochMetrics(1.2, 1.0, 0.7), EpochMetrics(0.7, 0.6, 0.85), EpochMetrics(0.4, 0.5, 0.9)),
        drop_rate_curve=(
            DropRatePoint(0.0, 0.81, 0.93),
            DropRatePoint(0.5, 0.62, 0.88),
            DropRatePoint(0.9, 0.33, 0.74),
        ),
        prediction_bytes=2939.0,
        device_mac_fraction=0.52,
        rate_curves=None,
        confusion=confusion,
        misclassifications=(Misclassification(text, np.zeros((32, 32, 3), np.uint8), classes[0], classes[1], 0.987),),
    )
    return replace(result, **changes)


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.text_fragments = []
        self.feed(html)
        self.text = " ".join("".join(self.text_fragments).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text_fragments.append(data)


def render_page(*args, **changes):
    return ParsedPage(render_training_report(create_result(*args, **changes)))


def assert_markup_is_escaped(page):
    reference_page = render_page()
    assert set(page.tags) <= {*reference_page.tags, "tbody"}
    assert {name for name, _ in page.attributes} == {name for name, _ in reference_page.attributes}
    assert f"predicted {MARKUP}" in page.text
    assert f"{MARKUP}, split at {MARKUP}" in page.text
    assert {("alt", MARKUP), ("title", MARKUP)} <= set(page.attributes)


def test_page_contains_the_metrics():
    result = create_result()
    text = render_page().text
    for expected in (
        *(
            "50.0%",
            "70.0%",
            "90.0%",
            "82.6% – 94.5%",
            "1,200 train",
            str(result.adapter.channel),
            "320",
            "MB up9.6",
            "readout only",
        ),
        *("62.0%88.0%", "predicted dog", "98.7% confidence", "1 of 7", "some of your images", "at most 500"),
        *("209.7", "12.6", "server queue", result.decision, result.latency.verdict),
        *("mean over classes: 87.5%", "cat85.1%", "corrected: 24, regressed: 4", "a significant gain"),
        *("Device only", "60.0%", "calibration error is 0.031", "2.0% of the test images are marked unknown"),
    ):
        assert expected in text
    assert "emulated" not in text


def test_page_is_self_contained():
    html = render_training_report(create_result())
    page = ParsedPage(html)
    assert not {"script", "link", "iframe", "object"} & set(page.tags)
    assert [value[:11] for name, value in page.attributes if name in ("src", "href")] == ["data:image/"]
    assert not re.search(r"url\(|@import|https?:", html)
    assert re.search(r"\"Content-Security-Policy\"\s+content=\"default-src 'none'; img-src data:;", html)


def test_markup_is_escaped():
    assert_markup_is_escaped(render_page(("cat", MARKUP), MARKUP))


def test_markup_is_escaped_in_a_browser(tmp_path):
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed.")
    report = tmp_path / "report.html"
    report.write_text(render_training_report(create_result(("猫", MARKUP), MARKUP)), encoding="utf-8")
    command = [
        *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", report.as_uri()),
    ]
    page = ParsedPage(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=60).stdout)
    assert "tbody" in page.tags  # only a browser's parser adds it
    assert "猫" in page.text
    assert_markup_is_escaped(page)


def test_missing_results_are_explained():
    page = render_page(
        accuracy=Accuracy(None, 1.0, 1.0, 1.0, 0.5), drop_rate_curve=(), misclassifications=(), warnings=()
    )
    for expected in ("lacks these classes", "skipped under privacy noise", "no misclassifications"):
        assert expected in page.text
    assert not re.search("None|your images|warnings", page.text)


def test_emulated_link_and_bandwidth_mismatch_are_labeled():
    text = render_page(latency=replace(LATENCY, emulated_rate=40.0, mbps_interval=(39.0, 41.0), agrees=False)).text
    assert "measured (emulated link)" in text
    assert "The link, emulated at 40 Mbit/s, is slower" in text


def test_long_warning_list_is_collapsed_and_truncated():
    page = render_page(warnings=tuple(f"{index}.jpg is damaged." for index in range(5000)))
    assert ("open", None) in render_page().attributes
    assert ("open", None) not in page.attributes
    assert page.tags.count("li") == 200
    assert "4,800 more" in page.text


def test_other_column_appears_only_when_used():
    assert build_confusion_table(np.array([[3, 1, 0], [0, 4, 0]]), "ab").rows == [[3, 1], [0, 4]]
    assert build_confusion_table(np.array([[3, 1, 0], [0, 4, 2]]), "ab").rows == [[3, 1, 0], [0, 4, 2]]
    assert "other correct" not in render_page().text
    assert "other correct" in render_page(confusion=np.array([[0, 0, 0], [0, 4, 2]])).text


def test_large_confusion_matrix_shows_the_most_confused_classes():
    classes = tuple(f"class {index}" for index in range(1000))
    confusion = np.random.default_rng(0).integers(0, 2, (1000, 1001))
    confusion[700, 30] = 9
    confusion[999, 1000] = 8
    table = build_confusion_table(confusion, classes)
    assert table.classes[:3] == ["class 700", "class 30", "class 999"]
    assert len(table.classes) == MAX_CLASSES
    assert (table.rows[0][1], sum(table.rows[0])) == (9, confusion[700].sum())
    html = render_training_report(create_result(classes, confusion=confusion))
    assert "most confused of 1,000 classes" in html
    assert len(html) < 100_000
    assert "None of the 1,000 classes" in render_page(classes, confusion=np.eye(1000, 1001, dtype=np.int64)).text


@pytest.mark.parametrize("is_percentage", [False, True])
@pytest.mark.parametrize("values", [[0.0], [1.0], [0.5, 0.5], [0.9, math.nan, math.inf], np.linspace(1, 0, 100)])
def test_points_stay_inside_the_plot(values, is_percentage):
    chart = build_epoch_chart({"line": values}, is_percentage=is_percentage)
    assert len(chart.lines["line"]) == np.isfinite(values).sum()
    assert all(0 <= point.x <= 100 and 0 <= point.y <= 100 for point in chart.lines["line"])
    assert len(chart.x.ticks) <= 8
    assert 2 <= len(set(chart.y.ticks.values())) == len(chart.y.ticks) <= 8


def test_chart_axes_point_right_and_up():
    first, second = build_epoch_chart({"line": [0.0, 1.0]}).lines["line"]
    assert (first.x, first.y, second.x, second.y) == (25, 100, 75, 0)


@pytest.mark.parametrize(
    ("shape", "size", "is_pixelated"), [((32, 32), (32, 32), True), ((256, 512), (128, 64), False)]
)
def test_thumbnails_are_small_and_keep_their_color(shape, size, is_pixelated):
    thumbnail = create_thumbnail(np.full((*shape, 3), (200, 30, 90), np.uint8))
    image = Image.open(io.BytesIO(base64.b64decode(thumbnail.uri.partition(",")[2])))
    assert (image.size, thumbnail.is_pixelated) == (size, is_pixelated)
    assert image.getpixel((5, 5)) == pytest.approx((200, 30, 90), abs=3)
