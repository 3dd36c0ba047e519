"""Compares SALT, PyTorch RPC and hivemind on a shaped link between two network namespaces."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.network import SERVER_IP, Network, create_network
from benchmarks.processes import build_module_command, describe_hardware, record_result, run_json_command, run_server
from benchmarks.speed.job import Job
from benchmarks.speed.peers import PEERS
from salt_server.models.loading import load_model

SLOW_CONTENDERS = ("SALT, paper's recipe", *PEERS)
COMPUTE_LIMITS = ("one process, lock-step", "one process, overlapped")
_THROUGHPUT_AND_PREDICTION = ("throughput", "prediction")
_SHORT_EPOCHS = 4  # one view of each image, so the head's fraction of the time is that of a whole run


@dataclass(frozen=True)
class Testbed:
    """A shaped link with a SALT server at one end."""

    network: Network
    job: Job

    def measure_contender(self, contender: str, **job_settings: Any) -> dict:
        """Run one job in the client's namespace. A peer gets a server of its own for it."""
        job = replace(self.job, contender=contender, **job_settings)
        peer_command = build_module_command("benchmarks.speed.peers", contender, job.model, job.split)
        with run_server([*self.network.server, *peer_command]) if contender in PEERS else nullcontext("") as address:
            job = replace(job, peer_address=address, start_time=time.time())
            command = build_module_command("benchmarks.speed.device", json.dumps(asdict(job)))
            result = run_json_command([*self.network.client, *command])
        print(contender, result, file=sys.stderr, flush=True)
        return result

    def run_client(self, *arguments: object) -> dict:
        """Run a salt-client command, and return its JSON output."""
        return run_json_command(self._build_client_command(*arguments))

    def time_training(self, *arguments: object) -> dict:
        """Run `salt-client train`, and time the whole process and its part before the test split is scored."""
        class_options = ("--classes", ",".join(self.job.classes)) if self.job.classes else ()
        with tempfile.TemporaryDirectory() as directory:
            options = ("--data", self.job.data, *class_options, "--out", self.job.adapter or Path(directory, "adapter"))
            start = time.perf_counter()
            command = self._build_client_command("train", *options, *arguments)
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
                for line in process.stderr:
                    print(line, end="", file=sys.stderr, flush=True)
                    if line.startswith("Testing"):
                        break
                seconds = {"seconds_before_test": time.perf_counter() - start}
                summary = json.loads(process.communicate()[0])
            seconds["wall_seconds"] = time.perf_counter() - start
        return seconds | {key: summary[key] for key in ("accuracy", "adapter_kept", "training", "prediction")}

    def compare_contenders(
        self,
        image_count: int,
        slow_image_count: int,
        slow_epochs: int = _SHORT_EPOCHS,
        measurements: tuple[str, ...] = ("throughput",),
    ) -> dict:
        """Measure SALT on `image_count` images, and each slow contender on a shorter run."""
        results = {"SALT": self.measure_contender("SALT", images=image_count, measurements=measurements)}
        for name in SLOW_CONTENDERS:
            results[name] = self.measure_contender(
                name,
                images=slow_image_count,
                epochs=slow_epochs,
                measurements=measurements if name in PEERS else ("throughput",),
            )
        return results

    def _build_client_command(self, *arguments: object) -> list[str]:
        options = ("--server", self.job.server, "--insecure", "--json", "--device", "cpu")
        return [*self.network.client, *build_module_command("salt_client", *arguments, *options)]


@contextmanager
def create_testbed(job: Job, mbps: float, round_trip_seconds: float = 0.0, *server_options: str) -> Iterator[Testbed]:
    """Create the link, and start the SALT server on it."""
    options = ("--model", job.model, "--split", job.split, "--listen", f"{SERVER_IP}:50051", "--device", "cpu")
    command = build_module_command("salt_server", "serve", "--insecure", *options, *server_options)
    with create_network(mbps, round_trip_seconds) as network, run_server([*network.server, *command]) as address:
        yield Testbed(network, replace(job, server=address))


def measure_headline(job: Job) -> dict:
    """Compare all contenders and the compute limits at 80 Mbit/s."""
    with create_testbed(job, 80) as testbed:
        results = testbed.compare_contenders(5120, 256, measurements=_THROUGHPUT_AND_PREDICTION)
        return results | {name: testbed.measure_contender(name, images=5120) for name in COMPUTE_LIMITS}


def measure_transform(job: Job) -> dict:
    """Compare a whole default run, which fits a transform, with the compute limit and the peers at 8 Mbit/s."""
    with create_testbed(job, 8) as testbed:
        results = {"SALT": testbed.time_training()}
        results[COMPUTE_LIMITS[1]] = testbed.measure_contender(COMPUTE_LIMITS[1], images=2560)
        return results | {name: testbed.measure_contender(name, images=1, epochs=2) for name in PEERS}


def measure_gradient_check(job: Job) -> dict:
    """Measure the throughput with and without gradient verification."""
    contenders = ("SALT", "SALT, no gradient check", COMPUTE_LIMITS[1])
    with create_testbed(job, 80) as testbed:
        return {name: testbed.measure_contender(name, images=2560) for name in contenders}


def measure_techniques(job: Job) -> dict:
    """Add one optimization at a time. The server computes in fp32 until the last."""
    image_counts = {"fp32, lock-step, no cache": 128, "+ codec": 640, "+ overlap": 1280, "+ head cache": 1280}
    with create_testbed(job, 80, 0.0, "--fp32") as testbed:
        results = {
            name: testbed.measure_contender(name, images=count, epochs=_SHORT_EPOCHS)
            for name, count in image_counts.items()
        }
    if describe_hardware()["bf16"]:
        with create_testbed(job, 80) as testbed:
            results["+ bf16"] = testbed.measure_contender("SALT", images=2560, epochs=_SHORT_EPOCHS)
    return results


def measure_links(job: Job) -> dict:
    """Compare the contenders on a slow, a fast and a high-latency link."""
    cases = {
        "8 Mbit/s": ((8, 0), (384, 1, 1)),
        "800 Mbit/s": ((800, 0), (2560, 384)),
        "80 Mbit/s, 50 ms": ((80, 0.05), (5120, 1)),
    }
    results = {}
    for name, (link_settings, run_sizes) in cases.items():
        with create_testbed(job, *link_settings) as testbed:
            results[name] = testbed.compare_contenders(*run_sizes)
    return results


def measure_large_model(job: Job) -> dict:
    """Compare the contenders with a 224-pixel model."""
    load_model(job.model)  # downloads the weights, since the namespaces have no route to the internet
    with create_testbed(job, 80) as testbed:
        results = testbed.compare_contenders(192, 1, measurements=_THROUGHPUT_AND_PREDICTION)
        return results | {COMPUTE_LIMITS[1]: testbed.measure_contender(COMPUTE_LIMITS[1], images=192)}


def measure_bandwidth_model(job: Job) -> dict:
    """Run `salt-client latency` with the true bandwidth, and once with a wrong one."""
    cases = ((80, 80, "paper", 5), (80, 80, "default", 12), (20, 20, "paper", 3), (20, 80, "paper", 1))
    results = {}
    with create_testbed(job, 80) as testbed:
        for actual_mbps, modeled_mbps, recipe, step_count in cases:
            testbed.network.set_bandwidth(actual_mbps)
            options = ("--recipe", recipe, "--bandwidth", modeled_mbps, "--steps", step_count, "--data", job.data)
            name = f"{recipe} recipe, {actual_mbps} Mbit/s, modeled as {modeled_mbps}"
            results[name] = testbed.run_client("latency", *options)
    return results


def measure_time_to_target(job: Job) -> dict:
    """Time SALT and PyTorch RPC to the first whole number of epochs that reaches the target accuracy."""
    with create_testbed(job, 80) as testbed:
        runs = []
        for epochs in range(7):
            runs.append(testbed.time_training("--loss-rate", 0.75, "--epochs", epochs))
            if runs[-1]["accuracy"]["adapted"] >= job.target:
                break
        peer = testbed.measure_contender(
            PEERS[0], measurements=("time_to_target",), loss_rate=0.75, timeout_seconds=51 * runs[-1]["wall_seconds"]
        )
    return {"target": job.target, "SALT": runs, PEERS[0]: peer["time_to_target"]}


PARTS = {
    "headline": measure_headline,
    "transform": measure_transform,
    "gradient_check": measure_gradient_check,
    "techniques": measure_techniques,
    "links": measure_links,
    "large": measure_large_model,
    "wire_model": measure_bandwidth_model,
    "time_to_target": measure_time_to_target,
}


def main(
    model: Annotated[str, typer.Option(help="A CIFAR-10 model directory.")],
    photos: Annotated[str, typer.Option(help="Class directories of photos, for the 224-pixel model.")],
    data: str = "cifar10",
    classes: str = "airplane,automobile,bird,cat,deer",
    split: str = "AfterBlock2",
    large_model: str = "timm/resnet18.a1_in1k",
    large_split: str = "layer3",
    adapter: Annotated[str, typer.Option(help="With --only transform, the directory to keep its adapter in.")] = "",
    only: Annotated[list[str] | None, typer.Option(help=", ".join(PARTS))] = None,
    out: Path = Path("benchmarks/results/speed.json"),
) -> None:
    """Run the parts. With --only, the other parts in --out are kept. Compare figures only within one part."""
    small_job = Job(model, split, data, classes.split(","), adapter=adapter)
    large_job = Job(large_model, large_split, photos, None)
    for name in only or PARTS:
        record_result(out, name, PARTS[name](large_job if name == "large" else small_job))


if __name__ == "__main__":
    typer.run(main)
