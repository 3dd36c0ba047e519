"""Measures what each output defense costs an honest device. docs/vendor-audit.md has the results."""

from pathlib import Path
from unittest import mock

import typer

import salt_client
from benchmarks.processes import record_result
from salt_client.demo import create_demo_dataset
from salt_common.data.loading import load_dataset
from salt_server.models.loading import load_model
from salt_server.output_defenses import OneBitGradients, RoundedLogits, TopLogits
from salt_server.runtime.served_model import prepare_model
from tests.support.forgery import run_tail_server


def main(
    model: str | None = None,
    data: str | None = None,
    split: str = "layer1",
    epochs: int = 4,
    logit_step: float = 2.0,
    out: Path = Path("benchmarks/results/output-defenses.json"),
) -> None:
    """Train against each defense, and also evaluate the adapter that was trained against none."""
    dataset = load_dataset(data) if data else create_demo_dataset()
    served_model = prepare_model(load_model(model), split)
    recipe = salt_client.Recipe(epochs=epochs, width=32, normalize_contrast=False)
    cases = {
        "none": (),
        "--top-logits 1": (TopLogits(1),),
        f"--logit-step {logit_step:g}": (RoundedLogits(logit_step),),
        "--one-bit-gradients": (OneBitGradients(),),
    }
    adapters = []
    with run_tail_server(served_model) as address, salt_client.connect(address) as split_model:
        for name, defenses in cases.items():
            with mock.patch.object(served_model.tail, "defenses", defenses):
                result = salt_client.train(split_model, dataset, recipe=recipe)
                adapters.append(result.adapter)
                measurements = {
                    "test_images": result.images["test"],
                    "untrained": result.accuracy.untrained,
                    "adapted": result.accuracy.adapted,
                    "prediction_bytes": round(result.prediction_bytes),
                    "existing_adapter": salt_client.evaluate(split_model, dataset, adapters[0]).accuracy,
                }
            record_result(out, name, measurements)


if __name__ == "__main__":
    typer.run(main)
