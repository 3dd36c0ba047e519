"""Runs `python -m salt_client`."""

from salt_client.cli import main

main()
