"""The link verdict at the end of a real training run."""

from dataclasses import replace

import salt_client


def test_round_trips_of_small_steps_do_not_make_loopback_slow(address, fast_recipe):
    """Steps of two samples take far longer than their few kilobytes would at 80 Mbit/s."""
    with salt_client.connect(address) as model:
        result = salt_client.train(model, classes=["3", "5"], recipe=replace(fast_recipe, epochs=1, batch_size=2))
    assert "slower" not in result.latency.verdict
    assert result.latency.round_trip_seconds > 0
    traffic_bytes = result.training.bytes_up + result.training.bytes_down
    assert 0 < result.latency.probe_bytes <= max(0.1 * traffic_bytes, 21_000)
