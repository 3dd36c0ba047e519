from types import SimpleNamespace

import pytest

from salt_common.limits import MAX_PACKETS
from salt_common.protocol.congestion import DelayBasedWindow

PACKET_SIZE = 1200


def simulate_window(phases):
    """Return the window in packets after `phases`: (packet count, RTT in seconds, losses for each delivery)."""
    control = DelayBasedWindow(max_datagram_size=PACKET_SIZE)
    now = 0.0
    for packet_count, rtt, loss_count in phases:
        for _ in range(packet_count):
            now += 0.005
            packet = SimpleNamespace(sent_bytes=PACKET_SIZE, sent_time=now - rtt)
            for _ in range(loss_count + 1):
                control.on_packet_sent(packet=packet)
            control.on_packet_acked(now=now, packet=packet)
            control.on_rtt_measurement(now=now, rtt=rtt)
            control.on_packets_lost(now=now, packets=[packet] * loss_count)
    assert control.bytes_in_flight == 0
    return control.congestion_window / PACKET_SIZE


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        pytest.param([(2000, 0.01, 0)], MAX_PACKETS, id="no queue"),
        pytest.param([(100, 0.01, 1)], 60, id="50% random loss"),
        pytest.param([(100, 0.01, 0), (3, 0.5, 0)], 113, id="a few late acknowledgements"),
        pytest.param([(100, 0.01, 0), (200, 0.05, 0)], 2, id="a standing queue"),
        pytest.param([(100, 0.01, 0), (200, 0.02, 1)], 10, id="loss at a short queue"),
        pytest.param([(100, 0.01, 0), (200, 0.01, 4)], 10, id="a policer"),
        pytest.param([(100, 0.01, 0), (4000, 0.05, 0)], MAX_PACKETS, id="a longer route"),
    ],
)
def test_window_follows_queueing_delay_and_not_random_loss(phases, expected):
    assert simulate_window(phases) == pytest.approx(expected, rel=0.25)
