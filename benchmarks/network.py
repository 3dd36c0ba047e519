"""Creates two network namespaces with a shaped link between them. Needs root and iproute2."""

import fcntl
import os
import queue
import select
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "link0"
SERVER_IP = "10.77.0.1"
CLIENT_IP = "10.77.0.2"

_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADER = 0x1001
_DELAYED_MTU = 9000  # fewer packets, so that the relay takes little of the CPU that is being measured


@dataclass(frozen=True)
class Network:
    """A link between two namespaces. `server` and `client` are the prefixes that run a command in each."""

    server: list[str]
    client: list[str]

    def set_bandwidth(self, mbps: float) -> None:
        """Limit each direction to `mbps`."""
        burst_bytes = max(int(mbps * 1e6 / 8 * 0.001), 2 * _DELAYED_MTU)  # a millisecond of traffic
        command = f"tc qdisc replace dev {INTERFACE} root tbf rate {mbps}mbit burst {burst_bytes} limit 16mb"
        for prefix in (self.server, self.client):
            _run_command(*prefix, *command.split())

    def set_drop_rate(self, rate: float) -> None:
        """Make each side drop that fraction of its incoming packets, at random. Needs nftables."""
        drop_rule = f"iifname {INTERFACE} numgen random mod 10000 < {round(10000 * rate)} drop" if rate else ""
        rules = f"flush ruleset; table ip loss {{ chain in {{ type filter hook input priority 0; {drop_rule}\n}}\n}}"
        for prefix in (self.server, self.client):
            # With segmentation offload, one drop would remove many TCP segments.
            _run_command(*prefix, "ip", "link", "set", INTERFACE, "gso_max_segs", "1")
            _run_command(*prefix, "nft", rules)


@contextmanager
def create_network(mbps: float, round_trip_seconds: float = 0.0) -> Iterator[Network]:
    """Yield a link of a veth pair or, to add a round-trip time, of two TUN devices and a relay that delays packets."""
    namespaces = [f"salt{side}{os.getpid()}" for side in "sc"]
    with ExitStack() as exit_stack:
        for namespace in namespaces:
            _run_command("ip", "netns", "add", namespace)
            exit_stack.callback(_run_command, "ip", "netns", "delete", namespace)
        if round_trip_seconds:
            exit_stack.enter_context(_relay_with_delay(namespaces, round_trip_seconds / 2))
        else:
            command = f"ip link add {INTERFACE} netns {namespaces[0]} type veth peer {INTERFACE} netns {namespaces[1]}"
            _run_command(*command.split())
        for namespace, address in zip(namespaces, (SERVER_IP, CLIENT_IP), strict=True):
            for command in (f"address add {address}/24 dev {INTERFACE}", f"link set {INTERFACE} up", "link set lo up"):
                _run_command("ip", "-n", namespace, *command.split())
        network = Network(*(["ip", "netns", "exec", namespace] for namespace in namespaces))
        network.set_bandwidth(mbps)
        yield network


def read_link_byte_counts() -> tuple[int, int]:
    """Return the bytes that this process's namespace has sent and received on the link, headers included."""
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if f"{INTERFACE}:" in line)
    counters = line.partition(":")[2].split()
    return int(counters[8]), int(counters[0])


@contextmanager
def _relay_with_delay(namespaces: list[str], delay_seconds: float) -> Iterator[None]:
    descriptors = [os.open("/dev/net/tun", os.O_RDWR) for _ in namespaces]
    for namespace, descriptor in zip(namespaces, descriptors, strict=True):
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", namespace.encode(), _TUN_WITHOUT_HEADER))
        command = f"ip link set {namespace} netns {namespace} name {INTERFACE} mtu {_DELAYED_MTU} txqueuelen 10000"
        _run_command(*command.split())
    packets: queue.SimpleQueue[tuple[float, int, bytes] | None] = queue.SimpleQueue()
    stop_event = threading.Event()

    def receive_packets() -> None:
        while not stop_event.is_set():
            for source in select.select(descriptors, [], [], 0.2)[0]:
                destination = descriptors[1 - descriptors.index(source)]
                packets.put((time.monotonic() + delay_seconds, destination, os.read(source, 65536)))
        packets.put(None)

    def deliver_packets() -> None:
        for delivery_time, destination, packet in iter(packets.get, None):
            time.sleep(max(delivery_time - time.monotonic(), 0))
            with suppress(OSError):  # the other interface is not up yet
                os.write(destination, packet)

    threads = [threading.Thread(target=target) for target in (receive_packets, deliver_packets)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
        for descriptor in descriptors:
            os.close(descriptor)


def _run_command(*command: str) -> None:
    subprocess.run(command, check=True)
