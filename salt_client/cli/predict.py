"""The `salt-client predict` command."""

import json
import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import salt_client
from salt_client.cli import options
from salt_client.cli.connection import ConnectionOptions, add_connection_options
from salt_client.inference.prediction import FALLBACK_DEADLINE_SECONDS, FrameError, Outcome, format_location
from salt_client.transport.defaults import DEADLINE_SECONDS
from salt_common.errors import InputError, LostError, SaltError
from salt_common.utils.console import escape_control_characters

log = logging.getLogger(__name__)

_DEADLINE_HELP = (
    f"With --fallback, when the device answers (default: {1e3 * FALLBACK_DEADLINE_SECONDS:g}). With only --datagram, "
    f"how long the server waits for missing datagrams (default: {1e3 * DEADLINE_SECONDS:g})."
)


@add_connection_options
def run_predict(
    connection: ConnectionOptions,
    paths: Annotated[list[Path], typer.Argument(metavar="IMAGE_VIDEO_OR_DIRECTORY...")],
    adapter: options.OptionalAdapter = None,
    allow_clean_features: options.AllowCleanFeatures = False,
    top_k: Annotated[int, typer.Option(metavar="K", help="List the K most probable classes.")] = 1,
    fallback: Annotated[
        bool, typer.Option("--fallback", help="Answer from the device when the server fails or misses the deadline.")
    ] = False,
    datagram: Annotated[
        bool, typer.Option("--datagram", help="Send QUIC datagrams, and predict from those that arrive in time.")
    ] = False,
    deadline_ms: Annotated[float | None, typer.Option("--deadline", metavar="MS", help=_DEADLINE_HELP)] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="The most predictions in flight. Default: 12, or 1 with --datagram.")
    ] = None,
    encrypted: Annotated[
        bool, typer.Option("--encrypted", help="Send the features encrypted with CKKS. The tail must be affine.")
    ] = False,
    second_server: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Send each server one secret share. The tail must be affine."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Predict the class of each image, and of each frame of a video."""
    if datagram and (encrypted or second_server is not None):  # Predictor detects it only after connecting
        raise InputError("--datagram cannot be combined with --encrypted or --second-server. Omit --datagram.")
    deadline = None if deadline_ms is None else deadline_ms / 1e3
    datagram_deadline = DEADLINE_SECONDS if deadline is None else deadline
    if fallback:
        connection = replace(connection, retry_timeout=0)  # the fallback's probes replace the retries
        datagram_deadline = min(DEADLINE_SECONDS, (deadline or FALLBACK_DEADLINE_SECONDS) / 2)
    elif deadline is not None and not datagram:
        log.warning("--deadline has no effect without --fallback or --datagram.")
    print_outcome = _print_json if as_json else partial(_print_text, show_source=fallback)
    failure_count = 0
    with salt_client.Predictor(
        partial(connection.connect, datagram=datagram, deadline=datagram_deadline),
        adapter,
        allow_clean_features=allow_clean_features,
        top_k=top_k,
        fallback=fallback,
        deadline=deadline if fallback else None,
        concurrency=concurrency,
        device=connection.device,
        encrypted=encrypted,
        second_server=None if second_server is None else replace(connection, server=second_server).connect,
    ) as predictor:
        if not adapter:
            log.info("No --adapter was given, so these are predictions of the model as served, with no noise.")
        for path, outcome in predictor.predict_files(paths):
            failure_count += isinstance(outcome, SaltError)
            print_outcome(path, outcome)
    if failure_count:
        raise InputError(f"Prediction failed for {failure_count} of the paths or frames. See their errors above.")


def _print_json(path: Path, outcome: Outcome) -> None:
    fields: dict[str, Any]
    if isinstance(outcome, FrameError):
        fields = {"error": str(outcome), "frame": outcome.frame, "time": outcome.time}
    elif isinstance(outcome, SaltError):
        fields = {"error": str(outcome)}
    else:
        fields = asdict(outcome)
        if outcome.frame is None:
            del fields["frame"], fields["time"]
    print(json.dumps({"path": str(path)} | fields), flush=True)


def _print_text(path: Path, outcome: Outcome, *, show_source: bool) -> None:
    if isinstance(outcome, LostError):
        log.warning("%s: %s", path, outcome)
    elif isinstance(outcome, SaltError):
        log.warning("%s", outcome)  # it already names the path
    else:
        loss_note = f", from {outcome.arrived:.0%} of the features" if 0 < outcome.arrived < 1 else ""
        classes = [f"{outcome.label} ({outcome.probability:.1%}{loss_note})"]
        classes += [f"{entry.label} ({entry.probability:.1%})" for entry in outcome.top_k[1:]]
        line = f"{format_location(path, outcome.frame, outcome.time)}: {', '.join(classes)}"
        if outcome.unknown:
            line += " [unknown]"
        if show_source:
            line += f" [source: {outcome.source}]"
        print(escape_control_characters(line), flush=True)
