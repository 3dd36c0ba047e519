"""The options that several commands share, and their conversion to API arguments."""

import math
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

import salt_client

DATA_HELP = "A directory of images, a .csv, .zip or .npz file, cifar10, cifar100 or digits."


class RecipeName(str, Enum):
    """The values of --recipe."""

    default = "default"
    paper = "paper"


def _validate_bandwidth(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"The rate in Mbit/s must be finite and above 0, got {value:g}.")
    return value


Json = Annotated[bool, typer.Option("--json", help="Print only the results, as JSON.")]
Data = Annotated[str, typer.Option(help=DATA_HELP)]
Classes = Annotated[str | None, typer.Option(metavar="A,B", help="Use only these classes of the data set.")]
TrainedAdapter = Annotated[Path, typer.Option(help="A directory that train wrote.")]
OptionalAdapter = Annotated[
    Path | None, typer.Option(help="A directory that train or export wrote. Default: no adapter.")
]
AllowCleanFeatures = Annotated[
    bool,
    typer.Option(
        "--allow-clean-features",
        help="With no --adapter, send undefended features even after a private run with this server.",
    ),
]
Recipe = Annotated[RecipeName, typer.Option("--recipe", help="The hyperparameters: the fast default, or the paper's.")]
Codec = Annotated[
    str | None, typer.Option(help="fp32, fp16, int8, int4, int2 or int1, in both directions. Default: the recipe's.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="The samples in one step. Default: the recipe's.")]
Packets = Annotated[bool, typer.Option("--packets", help="Drop whole packets instead of single elements.")]
Burst = Annotated[float, typer.Option(metavar="N", help="Drop packets in bursts of this mean length.")]
Bandwidth = Annotated[
    float, typer.Option(metavar="MBIT", callback=_validate_bandwidth, help="The rate of the modeled link, in Mbit/s.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output of an earlier run at --out.")]


def build_recipe(name: RecipeName, codec_name: str | None, **overrides: Any) -> "salt_client.Recipe":
    """Return the named recipe, with `codec_name` for all tensors and with the `overrides` that are not None."""
    if codec_name is not None:
        codec = salt_client.Codec(codec_name, "zstd" if codec_name.startswith("int") else "none")
        overrides["codecs"] = salt_client.Codecs(codec, codec, codec)
    recipe = salt_client.PAPER if name == RecipeName.paper else salt_client.DEFAULT
    return replace(recipe, **{field: value for field, value in overrides.items() if value is not None})


def parse_classes(text: str | None) -> list[str] | None:
    """Return the comma-separated names in `text`, or None if the option was not given."""
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]
