"""The `salt-client export` command."""

from pathlib import Path
from typing import Annotated

import typer

import salt_client
from salt_client.cli import options
from salt_common.utils.console import escape_control_characters


def run_export(
    adapter: options.TrainedAdapter,
    out: Annotated[Path, typer.Option(help="The directory to write.")],
    overwrite: options.Overwrite = False,
) -> None:
    """Write the head and the adapter as ONNX, for predict and eval on a device with no torch."""
    salt_client.export(salt_client.load_adapter(adapter), out, overwrite=overwrite)
    print(escape_control_characters(f"Wrote {out}."))
