"""The `salt-client login` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

import salt_client
from salt_client.cli import options
from salt_client.cli.connection import Server
from salt_common.protocol.address import DEFAULT_ADDRESS
from salt_common.utils.console import escape_control_characters


def run_login(
    file: Annotated[Path, typer.Argument(help="The credentials file that salt-server grant wrote.")],
    server: Server = DEFAULT_ADDRESS,
    as_json: options.Json = False,
) -> None:
    """Store this device's credentials for a server."""
    stored_path = salt_client.login(server, file)
    if as_json:
        print(json.dumps({"credentials": str(stored_path)}))
    else:
        print(escape_control_characters(f"Stored in {stored_path}. You can delete {file}."))
