"""The `salt-client train` command."""

import json
import logging
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

import salt_client
from salt_client.cli import options
from salt_client.cli.connection import ConnectionOptions, add_connection_options
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.utils.console import escape_control_characters, show_progress

log = logging.getLogger(__name__)


class AdapterForm(str, Enum):
    """The values of --form."""

    residual = "residual"
    insertion = "insertion"


DropRate = Annotated[
    float,
    typer.Option("--loss-rate", metavar="P", help="The drop rate: the probability that the channel drops an element."),
]
Noise = Annotated[
    float,
    typer.Option(
        metavar="SIGMA", help="Clip the norm of the features, and add Gaussian noise of this standard deviation."
    ),
]
MaxTransmissions = Annotated[
    int | None,
    typer.Option("--sends", min=1, help="The maximum number of epochs that transmit a noised image. Default: 1."),
]
Binarize = Annotated[bool, typer.Option("--binarise", help="Quantize the features to two levels.")]
RandomRelu = Annotated[
    float, typer.Option(metavar="P", help="Apply R3eLU, which keeps an element with this probability.")
]
Decorrelate = Annotated[
    float, typer.Option(metavar="WEIGHT", help="The weight of NoPeek's distance-correlation penalty.")
]
LabelEpsilon = Annotated[
    float | None, typer.Option(metavar="EPSILON", help="Apply randomized response to the training labels.")
]
Adversary = Annotated[
    float, typer.Option(metavar="WEIGHT", help="The weight of ResSFL's penalty for what a decoder reconstructs.")
]
PruneChannels = Annotated[
    float, typer.Option(metavar="FRACTION", help="Set this fraction of the channels to zero, after DISCO.")
]
HideLabels = Annotated[
    bool, typer.Option("--hide-labels", help="Send random directions in place of gradients that reveal the labels.")
]
NoGradientCheck = Annotated[bool, typer.Option("--no-gradient-check", help="Do not verify the server's gradients.")]
Form = Annotated[AdapterForm, typer.Option(help="The adapter's output: z + S(z) if residual, S(z) if insertion.")]
Split = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A split that the server offers. Default: its --split, or else an early one."),
]
InitAdapter = Annotated[
    Path | None,
    typer.Option(
        metavar="DIRECTORY", help="Continue from this adapter, with more images, new classes or a new version."
    ),
]
ByteBudget = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="BYTES", help="The mean size of a prediction. Default: the smallest that costs no accuracy."
    ),
]
Epochs = Annotated[
    int | None, typer.Option(min=0, help="The maximum number of epochs. 0 trains no adapter. Default: the recipe's.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of all randomness except the privacy noise.")]


@add_connection_options
def run_train(
    connection: ConnectionOptions,
    data: Annotated[str | None, typer.Option(help=f"{options.DATA_HELP} Default: digits.")] = None,
    classes: options.Classes = None,
    init_adapter: InitAdapter = None,
    split: Split = None,
    byte_budget: ByteBudget = None,
    drop_rate: DropRate = 0.0,
    packets: options.Packets = False,
    burst: options.Burst = 0.0,
    noise: Noise = 0.0,
    max_transmissions: MaxTransmissions = None,
    binarize: Binarize = False,
    random_relu: RandomRelu = 0.0,
    decorrelate: Decorrelate = 0.0,
    adversary: Adversary = 0.0,
    prune_channels: PruneChannels = 0.0,
    label_epsilon: LabelEpsilon = None,
    hide_labels: HideLabels = False,
    no_gradient_check: NoGradientCheck = False,
    recipe_name: options.Recipe = options.RecipeName.default,
    codec: options.Codec = None,
    form: Form = AdapterForm.residual,
    epochs: Epochs = None,
    batch_size: options.BatchSize = None,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option(help="The directory to write. Default: adapter, adapter-2, ...")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the checkpoint beside --out.")] = False,
    overwrite: options.Overwrite = False,
    bandwidth: options.Bandwidth = PAPER_BANDWIDTH,
    as_json: options.Json = False,
) -> None:
    """Train an adapter, and save it with an HTML report."""
    from salt_client.cli.output_paths import reserve_output_paths
    from salt_common.data.loading import load_dataset
    from salt_common.utils.outputs import save_or_recover

    recipe = options.build_recipe(
        recipe_name,
        codec,
        split=split,
        byte_budget=byte_budget,
        form=form.value,
        epochs=epochs,
        batch_size=batch_size,
        max_transmissions=max_transmissions,
        decorrelation=decorrelate,
        adversary_weight=adversary,
        pruned_fraction=prune_channels,
        label_epsilon=label_epsilon,
        hide_labels=hide_labels,
        check_gradients=False if no_gradient_check else None,
    )
    channel = salt_client.Channel(
        drop_rate, noise, binarise=binarize, random_relu=random_relu, packets=packets, burst=burst
    )
    class_names = options.parse_classes(classes)
    dataset = load_dataset(data, class_names)  # rejects invalid data before torch is imported
    initial_adapter = salt_client.load_adapter(init_adapter) if init_adapter else None

    with (
        reserve_output_paths(out, resume=resume, overwrite=overwrite) as paths,
        connection.connect(channel=channel) as model,
    ):
        # These import torch, which would delay the error for an invalid connection option.
        from salt_client.reporting.text import print_training
        from salt_client.training.outputs import reserve_adapter_space

        if data is None:
            log.info("No --data was given, so this trains on the sample data: scikit-learn's handwritten digits.")
        _warn_of_ineffective_options(channel, recipe, max_transmissions, initial_adapter)
        with reserve_adapter_space(paths.directory, model, recipe), show_progress() as progress:
            result = salt_client.train(
                model,
                dataset,
                classes=class_names,
                recipe=recipe,
                init_adapter=initial_adapter,
                seed=seed,
                bandwidth=bandwidth,
                checkpoint=paths.checkpoint,
                resume=resume,
                progress=progress,
            )
        save_or_recover(paths.directory, lambda directory: result.save(directory, overwrite=overwrite))
    if as_json:
        print(json.dumps(result.summary() | {"adapter": str(paths.directory)}))
    else:
        print_training(result)
        print(escape_control_characters(f"Saved in {paths.directory}, with a report.html to open in a browser."))


def _warn_of_ineffective_options(
    channel: "salt_client.Channel",
    recipe: "salt_client.Recipe",
    max_transmissions: int | None,
    initial_adapter: "salt_client.SavedAdapter | None",
) -> None:
    if initial_adapter:
        channel = channel.inherit_settings(initial_adapter.channel)
    if (channel.packets or channel.burst) and not channel.loss_rate:
        log.warning("--packets and --burst have no effect without --loss-rate.")
    if max_transmissions and not channel.is_randomized:
        log.warning("--sends has no effect without --noise or --random-relu.")
    if channel.noise and not recipe.clip:
        log.warning("--recipe paper does not clip, and transmits each image in every epoch, so --noise can be undone.")
