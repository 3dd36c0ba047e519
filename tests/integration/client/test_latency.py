"""The latency report, on simulated links and on a throttled connection."""

import numpy as np
import pytest

import salt_client
from salt_client.evaluation.latency import STAGES, summarize_latency
from salt_client.transport.link_probe import probe_link
from salt_common.errors import LimitError, UnreachableError
from salt_common.limits import MAX_ECHO_BYTES
from salt_common.utils.metrics import CallMetrics


def create_echo(mbps, round_trip_seconds, mean_delay_seconds=0.0, seed=0):
    """Return the echo function of a simulated link. Contention adds an exponentially distributed delay."""
    rng = np.random.default_rng(seed)
    return lambda size: (2 * size, round_trip_seconds + 16 * size / (1e6 * mbps) + rng.exponential(mean_delay_seconds))


def summarize_link(echo, byte_budget=16 << 20):
    steps = [CallMetrics(bytes_up=600_000, bytes_down=400_000) for _ in range(3)]
    for step in steps:
        step.seconds["wire"] = 0.21
    estimate, byte_count = probe_link(echo, byte_budget, 0.0)
    options = {"feature_shape": (128, 8, 8), "batch_size": 128, "bandwidth": 80, "emulated_rate": None}
    return summarize_latency(steps, steps, **options, link_estimate=estimate, probe_bytes=byte_count)


def test_modeled_seconds_follow_the_paper():
    latency = summarize_link(create_echo(80, 0.001))
    assert latency.paper_model_seconds == pytest.approx(2 * 262_144 * 128 / 80e6)
    assert latency.paper_model_total_seconds == pytest.approx(3 * latency.paper_model_seconds)
    assert (latency.payload_model_seconds, latency.ratio) == pytest.approx((0.1, 2.1))


@pytest.mark.parametrize("round_trip_seconds", [0.0005, 0.03])
@pytest.mark.parametrize(("mbps", "expected_phrase"), [(78, "agrees with"), (20, "slower than"), (5000, "faster than")])
def test_verdict_depends_on_bandwidth_and_not_on_round_trip_time(mbps, expected_phrase, round_trip_seconds):
    latency = summarize_link(create_echo(mbps, round_trip_seconds))
    assert latency.estimated_mbps == pytest.approx(mbps)
    assert latency.round_trip_seconds == pytest.approx(round_trip_seconds, rel=0.05)
    assert expected_phrase in latency.verdict
    assert latency.agrees == (expected_phrase == "agrees with")


@pytest.mark.parametrize("mean_delay_seconds", [0.002, 0.02])
def test_contention_never_makes_a_fast_link_slower(mean_delay_seconds):
    verdicts = [summarize_link(create_echo(2000, 0.0003, mean_delay_seconds, seed)).verdict for seed in range(200)]
    assert all("faster than" in verdict or "not compared" in verdict for verdict in verdicts)


@pytest.mark.parametrize("byte_budget", [25_000, 300_000])
def test_small_probe_budget_is_respected_and_gives_no_verdict(byte_budget):
    latency = summarize_link(create_echo(40, 0.001), byte_budget)
    assert latency.probe_bytes <= byte_budget
    assert latency.agrees is None
    assert "not compared" in latency.verdict


def test_failed_probe_gives_no_estimate():
    def fail_echo(size):
        raise UnreachableError("No server answers.")

    latency = summarize_link(fail_echo)
    assert (latency.agrees, latency.estimated_mbps, latency.round_trip_seconds) == (None, None, None)
    assert "did not answer" in latency.verdict


def test_echo_has_a_size_limit(model):
    assert model.tail_client.transport.time_echo(1000)[0] == pytest.approx(2000, abs=10)
    with pytest.raises(LimitError, match="echo"):
        model.tail_client.transport.time_echo(MAX_ECHO_BYTES + 1)


def test_throttled_link_is_labeled_and_disagrees_with_a_faster_model(address):
    with salt_client.connect(address, pace=20) as model:
        recipe = salt_client.Recipe(codecs=salt_client.EXACT, batch_size=32)
        latency = salt_client.measure_latency(model, recipe=recipe, steps=2, bandwidth=80)
    assert latency.ratio > 3  # a busy machine can only make it slower
    assert latency.mbps_interval[0] < 22
    assert latency.agrees is False
    assert "emulated at 20 Mbit/s, is slower" in latency.verdict
    assert all(0 < latency.stages[stage]["p50"] <= latency.stages[stage]["p95"] for stage in STAGES)
