"""The salt-server command line. Each command imports its dependencies itself, so that --help does not load torch."""

import functools
import gc
import json
import logging
import sys
from collections.abc import Iterable
from datetime import date, datetime
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.errors import InputError
from salt_common.protocol.address import DEFAULT_ADDRESS
from salt_common.utils import console
from salt_server.limits import CLIENT_CALLS_PER_SECOND, MAX_DYNAMIC_BATCH_SIZE, MAX_WORKERS

app = console.create_app("Serve a closed image model: its head as a file, and its frozen tail over gRPC.")
console.add_version_option(app, "salt-server")

ModelOption = Annotated[
    str | None,
    typer.Option(
        help="timm/NAME, torchvision/NAME, hf/OWNER/NAME, a directory or module:function. Default: the demo model."
    ),
]
SplitOption = Annotated[str | None, typer.Option(help="The head's last module. See the splits command.")]
DataOption = Annotated[str, typer.Option(help="A directory, a .csv, .zip or .npz file, cifar10, cifar100 or digits.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed.")]
WeightsOption = Annotated[
    Path | None, typer.Option(help="Weights that replace the model's: safetensors, or a checkpoint saved by torch.")
]
WeightsEntryOption = Annotated[
    str | None, typer.Option(help="The state dict to use if --weights has several, such as state_dict_ema.")
]
PreprocessingOption = Annotated[
    Path | None,
    typer.Option(help="A preprocessor_config.json, or JSON with any of input_size, mean, std, crop and interpolation."),
]
StateOption = Annotated[
    Path | None, typer.Option(envvar="SALT_STATE", help="The directory of the certificate, tokens and ledger.")
]
TorchDeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: CUDA if it is available.")]
ClientIdArgument = Annotated[str, typer.Argument(help="The device's name.")]
LedgerOption = Annotated[
    str | None,
    typer.Option(
        envvar="SALT_LEDGER", metavar="URL", help="postgresql://... or sqlite:///PATH. Default: SQLite, in --state."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the list as JSON.")]


class Scope(str, Enum):
    """The values of --scope."""

    predict = "predict"
    train = "train"


@app.command()
def serve(
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="A TOML file of models and versions, reloaded when it changes."),
    ] = None,
    model: ModelOption = None,
    split: SplitOption = None,
    listen: Annotated[
        str, typer.Option(envvar="SALT_LISTEN", metavar="HOST:PORT", help="The address to listen on.")
    ] = DEFAULT_ADDRESS,
    device: TorchDeviceOption = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Disable TLS and tokens on any address.")] = False,
    secure: Annotated[bool, typer.Option("--secure", help="Enable TLS and tokens on loopback too.")] = False,
    datagram: Annotated[bool, typer.Option("--datagram", help="Also serve predictions over QUIC, on UDP.")] = False,
    state: StateOption = None,
    ledger: LedgerOption = None,
    health: Annotated[
        str | None, typer.Option(envvar="SALT_HEALTH", metavar="HOST:PORT", help="A plaintext port for health checks.")
    ] = None,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A plaintext port for Prometheus.")] = None,
    rate: Annotated[
        float, typer.Option(min=0.01, max=1e9, help="The maximum number of calls per second of one device.")
    ] = CLIENT_CALLS_PER_SECOND,
    shared_batch: Annotated[
        int, typer.Option(min=1, help="The maximum number of predictions in one dynamic batch.")
    ] = MAX_DYNAMIC_BATCH_SIZE,
    workers: Annotated[int, typer.Option(min=1, max=MAX_WORKERS, help="The number of server processes.")] = 1,
    weights: WeightsOption = None,
    weights_entry: WeightsEntryOption = None,
    class_names: Annotated[
        Path | None, typer.Option(help="A file of class names: one per line, CSV, JSON or YAML.")
    ] = None,
    preprocessing: PreprocessingOption = None,
    fp32: Annotated[bool, typer.Option("--fp32", help="Never compute in reduced precision.")] = False,
    int8: Annotated[
        bool, typer.Option("--int8", help="Predict in int8 on an x86 CPU, even if logits change by up to 10%.")
    ] = False,
    top_logits: Annotated[
        int | None, typer.Option(metavar="K", help="Reveal only the K largest logits of a prediction.")
    ] = None,
    logit_step: Annotated[
        float | None, typer.Option(metavar="STEP", help="Round a prediction's logits to multiples of STEP.")
    ] = None,
    one_bit_gradients: Annotated[
        bool, typer.Option("--one-bit-gradients", help="Return at most one bit for each element of a gradient.")
    ] = False,
    as_child: Annotated[
        bool, typer.Option(hidden=True, help="Log as text, store no usage, and exit when stdin closes.")
    ] = False,
) -> None:
    """Split a model, or each model of --config, and serve until stopped."""
    from salt_server.accounting.database import Database
    from salt_server.config import ServerConfig
    from salt_server.model_config import SHARED_KEYS, ModelOptions, read_model_config

    config = ServerConfig(
        listen=listen,
        insecure=insecure,
        secure=secure,
        state=state,
        health=health,
        metrics=metrics,
        rate=rate,
        shared_batch=shared_batch,
        datagram=datagram,
        ledger=ledger,
        workers=workers,
        stores_usage=not as_child,
    )
    config.validate()
    Database(ledger, config.state_directory)  # rejects an invalid URL before torch is imported
    sources = (model, split, weights, weights_entry, class_names, preprocessing)
    options = ModelOptions(*sources, device, fp32, int8, top_logits, logit_step, one_bit_gradients)
    if config_path:
        if key := next((key for key, value in vars(options).items() if value and key not in SHARED_KEYS), None):
            raise InputError(f"--{key.replace('_', '-')} cannot be used with --config. Set {key} in the file's entry.")
        read_model_config(config_path, options)
    _check_override_files(preprocessing, class_names)
    _configure_server_logging(as_child)

    from salt_server.runtime.repository import ModelRepository
    from salt_server.runtime.served_model import load_served_model
    from salt_server.workers import ModelLoader, run_workers

    load_models: ModelLoader = functools.partial(load_served_model, options)
    if config_path:
        load_models = functools.partial(ModelRepository, config_path, options)
    watched_files = [sys.stdin] if as_child else []
    with run_workers(load_models, config, *watched_files) as server:
        models = ", ".join(
            f"{info.model_version} split at {info.split} ({_format_shape(info.feature_shape)})"
            for info in server.descriptions
        )
        security = "with TLS and tokens" if config.uses_tls else "in plain text"
        transports = ", with datagrams" if datagram else ""
        print(
            f"Serving {console.escape_control_characters(models)} {security}{transports}, ready on {server.address}",
            flush=True,
        )
        server.wait_for_shutdown()


@app.command("grant")
def grant_access(
    name: ClientIdArgument,
    scope: Annotated[Scope | None, typer.Option(help="predict allows no gradients. Default: train.")] = None,
    models: Annotated[
        str | None, typer.Option(metavar="A,B", help="The names of the models that it may use. Default: '*', for all.")
    ] = None,
    daily_quota: Annotated[
        str | None,
        typer.Option(metavar="SAMPLES", help="Predictions plus gradient samples in a UTC day. Default: unlimited."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Revoke the device's existing token. Omitted options keep their value.")
    ] = False,
    update: Annotated[bool, typer.Option("--update", help="Change the given options, and keep the token.")] = False,
    state: StateOption = None,
) -> None:
    """Print a device's credentials, for salt-client login. They cannot be shown again."""
    from salt_server.auth import tokens
    from salt_server.auth.grants import parse_grant_options
    from salt_server.config import get_state_directory

    directory = get_state_directory(state)
    grant_fields = parse_grant_options(scope.value if scope else None, models, daily_quota)
    if not update:
        tokens.grant_token(directory, name, replace=replace, deliver=tokens.print_credentials, **grant_fields)
    elif replace or not grant_fields:
        raise InputError("--update needs --scope, --models or --daily-quota, and excludes --replace.")
    else:
        tokens.update_grant(directory, name, **grant_fields)
        print(f"Updated {name}.")


@app.command("revoke")
def revoke_access(name: ClientIdArgument, state: StateOption = None) -> None:
    """Revoke a device's token. Running servers abort its open calls, and reject new ones."""
    from salt_server.auth import tokens
    from salt_server.config import get_state_directory

    tokens.revoke_token(get_state_directory(state), name)
    print(f"Revoked {name}.")


@app.command("devices")
def list_devices(state: StateOption = None, ledger: LedgerOption = None, as_json: JsonOption = False) -> None:
    """List the devices that have a token, with their grant, today's samples and their last use."""
    from salt_server.accounting import reports
    from salt_server.accounting.database import Database
    from salt_server.auth.tokens import list_grants
    from salt_server.config import get_state_directory

    directory = get_state_directory(state)
    rows = reports.build_device_rows(list_grants(directory), Database(ledger, directory))
    print(json.dumps(rows) if as_json else reports.format_device_table(rows))


@app.command("usage")
def report_usage(
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The first day, in UTC.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The last day, in UTC.")
    ] = None,
    state: StateOption = None,
    ledger: LedgerOption = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the list as CSV.")] = False,
) -> None:
    """Total the samples and bytes of each device and model, by default over all time."""
    gc.disable()  # the imports and the rows create no garbage, and collecting takes a quarter of the command's time

    from salt_server.accounting import reports
    from salt_server.accounting.database import Database
    from salt_server.config import get_state_directory

    first_day = since.date() if since else date.min
    last_day = until.date() if until else date.max
    if first_day > last_day:
        raise InputError(f"--since {first_day} is after --until {last_day}. Swap them.")
    if as_json and as_csv:
        raise InputError("--json and --csv are mutually exclusive. Pass only one of them.")
    rows = reports.build_usage_rows(Database(ledger, get_state_directory(state)), first_day, last_day)
    if as_csv:
        print(reports.format_csv(reports.USAGE_COLUMNS, rows), end="")
    else:
        print(json.dumps(rows) if as_json else reports.format_table(reports.USAGE_COLUMNS, rows))
    gc.freeze()  # skips the collection at exit


@app.command("splits")
def list_splits(
    model: ModelOption = None,
    bandwidth: Annotated[float, typer.Option(min=0.001, help="The uplink's bandwidth, in Mbit/s.")] = PAPER_BANDWIDTH,
    weights: WeightsOption = None,
    weights_entry: WeightsEntryOption = None,
    preprocessing: PreprocessingOption = None,
    as_json: JsonOption = False,
) -> None:
    """List a model's split points, with the compute and the upload that each needs for one image."""
    _check_override_files(preprocessing)

    from salt_server.models.loading import Overrides, load_model
    from salt_server.partitioning.costs import compute_split_costs

    costs = compute_split_costs(load_model(model, Overrides(weights, None, preprocessing, weights_entry)), bandwidth)
    if as_json:
        print(json.dumps([vars(cost) for cost in costs]))
        return
    header = ("split", "features", "device MMACs", "of total", "fp32 bytes", "encoded bytes")
    rows = (
        (
            f"{cost.name} (default)" if cost.default else cost.name,
            _format_shape(cost.shape),
            f"{cost.device_macs / 1e6:,.1f}",
            f"{cost.device_mac_fraction:.0%}",
            f"{cost.fp32_bytes:,}",
            f"{cost.encoded_bytes:,}",
            f"{cost.upload_seconds * 1e3:,.2f}",
        )
        for cost in costs
    )
    console.print_table((*header, f"ms at {bandwidth:g} Mbit/s"), rows)


@app.command("audit")
def audit_model(
    data: DataOption,
    model: ModelOption = None,
    split: SplitOption = None,
    max_query_count: Annotated[
        int | None,
        typer.Option("--queries", min=16, help="The most queries for a copy. Default: what fits in a few minutes."),
    ] = None,
    plot_path: Annotated[Path, typer.Option("--out", help="The SVG plot to write.")] = Path("vendor-audit.svg"),
    seed: SeedOption = 0,
    device: TorchDeviceOption = None,
    weights: WeightsOption = None,
    weights_entry: WeightsEntryOption = None,
    preprocessing: PreprocessingOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure how many queries a device with these images needs to copy the tail, and to change its predictions."""
    from salt_common.data.loading import load_dataset
    from salt_common.utils.files import write_file_atomically
    from salt_server.auditing import report
    from salt_server.auditing.images import check_image_count

    _check_override_files(preprocessing)
    report.check_plot_path(plot_path)
    dataset = load_dataset(data)
    check_image_count(dataset)  # rejects invalid data before torch is imported

    from salt_server.auditing.runner import AuditConfig, run_audit
    from salt_server.models.loading import Overrides, load_model

    classifier = load_model(model, Overrides(weights, None, preprocessing, weights_entry))
    with console.show_progress() as on_progress:
        result = run_audit(classifier, dataset, AuditConfig(split, max_query_count, seed, device), on_progress)
    if as_json:
        print(json.dumps(result.to_summary() | {"plot": str(plot_path)}))
    else:
        report.print_result(result)
    write_file_atomically(plot_path, report.render_plot(result).encode())
    print(f"Wrote {plot_path}.", file=sys.stderr)


@app.command("pretrain")
def pretrain_model(
    data: DataOption,
    output_directory: Annotated[Path, typer.Option("--out", help="The model directory to write.")],
    epochs: Annotated[
        int | None, typer.Option(min=1, help="The number of epochs. Default: 20, down to 8 for a large data set.")
    ] = None,
    holdout_fraction: Annotated[
        float, typer.Option("--withhold", min=0, max=0.9, help="The fraction of the images to exclude from training.")
    ] = 0.0,
    seed: SeedOption = 0,
    device: TorchDeviceOption = None,
) -> None:
    """Train a small backbone from scratch, and write it as a model directory."""
    from salt_common.data.loading import load_dataset

    dataset = load_dataset(data)  # rejects invalid data before torch is imported

    from salt_server.models.pretraining import PretrainingConfig, pretrain

    config = PretrainingConfig(epochs, holdout_fraction, seed, device)
    with console.show_progress() as on_progress:
        accuracy = pretrain(dataset, output_directory, config, on_progress)
    print(f"Wrote {output_directory}." + ("" if accuracy is None else f" Test accuracy: {accuracy:.1%}."))


@app.command("health")
def probe_health(
    address: Annotated[
        str, typer.Option("--health", envvar="SALT_HEALTH", metavar="HOST:PORT", help="The server's plaintext port.")
    ] = DEFAULT_ADDRESS,
) -> None:
    """Exit with status 0 if the server on this machine is ready, for a container's health check."""
    from salt_server.endpoints.health_probe import check_health

    check_health(address)
    print("Ready.")


def main() -> None:
    """Run the salt-server command."""
    console.run_app(app)


def _check_override_files(preprocessing: Path | None, class_names: Path | None = None) -> None:
    """Apply the files' limits before torch is imported. A pipe can be read only once, so it is left to `load_model`."""
    if preprocessing and preprocessing.is_file():
        from salt_common.data.preprocessing import Preprocessing
        from salt_common.utils.formats import read_json

        Preprocessing.from_settings(read_json(preprocessing))
    if class_names and class_names.is_file():
        from salt_common.utils.files import check_regular_file
        from salt_common.utils.input_files import MAX_TEXT_BYTES

        check_regular_file(class_names, MAX_TEXT_BYTES)


def _configure_server_logging(as_child: bool) -> None:
    from salt_server.telemetry import JsonFormatter

    if as_child:
        logging.getLogger("salt_server").setLevel(logging.WARNING)
        logging.getLogger("salt_server.models").setLevel(logging.INFO)
    else:
        console.configure_logging(JsonFormatter())


def _format_shape(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape))
