"""The `salt-client latency` command."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import salt_client
from salt_client.cli import options
from salt_client.cli.connection import ConnectionOptions, add_connection_options
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.utils.console import show_progress


@add_connection_options
def run_latency(
    connection: ConnectionOptions,
    bandwidth: options.Bandwidth = PAPER_BANDWIDTH,
    recipe_name: options.Recipe = options.RecipeName.default,
    codec: options.Codec = None,
    data: Annotated[
        str | None, typer.Option(help="Use the batch size for this data set. None of its images is sent.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="The number of steps to time.")] = 12,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
) -> None:
    """Time training steps on synthetic images, and compare the link with the paper's model."""
    from salt_client.reporting.text import print_latency
    from salt_common.data.loading import load_dataset

    recipe = options.build_recipe(recipe_name, codec, batch_size=batch_size)
    dataset = None if data is None else load_dataset(data)
    with connection.connect() as model, show_progress() as progress:
        latency = salt_client.measure_latency(
            model, dataset, recipe=recipe, steps=steps, bandwidth=bandwidth, progress=progress
        )
    if as_json:
        print(json.dumps(asdict(latency)))
    else:
        print_latency(latency)
