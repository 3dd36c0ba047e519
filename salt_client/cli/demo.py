"""The `salt-client demo` command."""

import json
import logging
from contextlib import nullcontext
from typing import Annotated

import typer

import salt_client
from salt_client.cli import options
from salt_client.cli.connection import Insecure, Server
from salt_common.protocol.address import DEFAULT_ADDRESS
from salt_common.utils.console import show_progress

log = logging.getLogger(__name__)


def run_demo(
    external: Annotated[
        bool, typer.Option("--external", help="Use the server at --server instead of starting one.")
    ] = False,
    server: Server = DEFAULT_ADDRESS,
    insecure: Insecure = False,
    as_json: options.Json = False,
) -> None:
    """Adapt a digit classifier to degraded images, over an emulated 5 Mbit/s link with a 50% drop rate."""
    from salt_client.demo import DROP_RATE, LINK_MBPS, RECIPE, create_demo_dataset, start_child_server
    from salt_client.reporting.text import print_training

    channel = salt_client.Channel(DROP_RATE)
    with (
        nullcontext(server) if external else start_child_server() as address,
        salt_client.connect(address, channel=channel, insecure=insecure, pace=LINK_MBPS) as model,
        show_progress() as progress,
    ):
        log.info("Adapting to blurred, low-contrast digits, over a link with a %g%% drop rate.", 100 * DROP_RATE)
        result = salt_client.train(model, create_demo_dataset(), recipe=RECIPE, bandwidth=LINK_MBPS, progress=progress)
    if as_json:
        print(json.dumps(result.summary()))
    else:
        print_training(result)
