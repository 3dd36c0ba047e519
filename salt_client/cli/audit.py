"""The `salt-client audit` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

import salt_client
from salt_client.cli import options
from salt_client.cli.connection import ConnectionOptions, add_connection_options
from salt_common.utils.console import escape_control_characters, show_progress


@add_connection_options
def run_audit(
    connection: ConnectionOptions,
    adapter: options.TrainedAdapter,
    data: options.Data,
    classes: options.Classes = None,
    attribute: Annotated[
        Path | None, typer.Option(help="A CSV file of images and values, for property inference.")
    ] = None,
    attacks: Annotated[
        list[str] | None,
        typer.Option("--attack", metavar="NAME", help="Run only this attack and knows_adapter. Can be repeated."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Training steps for each attacker. Default: 700, or 1200 with no noise.")
    ] = None,
    send_weaker: Annotated[
        bool,
        typer.Option("--send-weaker", help="Also measure accuracy with less noise, which reveals more to the server."),
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="The HTML report to write. Default: audit.html in --adapter.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Attack your adapter on this device, to measure what a server can learn."""
    from salt_client.cli.output_paths import select_audit_path
    from salt_client.reporting.text import print_audit
    from salt_common.data.loading import load_dataset
    from salt_common.utils.outputs import save_or_recover

    saved_adapter = salt_client.load_adapter(adapter)
    report_path = select_audit_path(adapter, out, overwrite=overwrite)
    dataset = load_dataset(data)
    with connection.connect() as model, show_progress() as progress:
        result = salt_client.audit(
            model,
            dataset,
            saved_adapter,
            classes=options.parse_classes(classes),
            attribute=attribute,
            attacks=attacks or None,
            steps=steps,
            send_weaker=send_weaker,
            progress=progress,
        )
    save_or_recover(report_path, result.save)
    if as_json:
        print(json.dumps(result.summary() | {"report": str(report_path)}))
    else:
        print_audit(result)
        print(escape_control_characters(f"Open {report_path} to see the reconstructed images."))
