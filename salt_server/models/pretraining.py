"""Trains a backbone from scratch, and writes it as a model directory."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional as F

from salt_common.data.augmentation import RANDOM_VALUES_PER_IMAGE, augment_images
from salt_common.data.class_balance import compute_balanced_accuracy, compute_sample_weights
from salt_common.data.dataset import DataSplit, map_in_batches
from salt_common.data.flip_invariance import is_flip_invariant
from salt_common.data.loading import DataSource, load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.nn.devices import configure_malloc, limit_torch_threads, select_compute_dtype, select_device
from salt_common.nn.optimizers import create_muon_optimizers, linear_warmup_decay, step_optimizers
from salt_common.utils.files import validate_output_directory
from salt_common.utils.outputs import lock_output, reserve_space, save_or_recover
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.typing import Floats, Indices
from salt_common.utils.validation import check_range
from salt_server.models.architectures import CIFAR_RESNET18, SMALL_RESNET, build_network
from salt_server.models.directory import write_model_directory
from salt_server.models.model import Model
from salt_server.models.pretraining_data import SMALL_INPUT_SIZE, load_pretraining_data

log = logging.getLogger(__name__)

MUON_MIN_SAMPLES = 10_001  # Muon needs fewer epochs than SGD, but only large batches amortize its expensive step
MICRO_BATCH_SIZE = 128  # also the sample count of batch norm's statistics. Larger passes are slower on a CPU

_MUON_BATCH_SIZE = 512
_SGD_BATCH_SIZE = 64
_EVALUATION_BATCH_SIZE = 256
_TARGET_SAMPLE_COUNT = 400_000  # over all epochs of a default run, so that CIFAR takes 8
_MIN_DEFAULT_EPOCHS = 8
_MAX_DEFAULT_EPOCHS = 20
_LABEL_SMOOTHING = 0.1
_MAX_UNWEIGHTED_RATIO = 2  # of the largest class to the smallest. Below it, class weights only add variance
_MAX_STATISTICS_IMAGES = 5000
_METADATA_BYTES = 1 << 20  # for config.json and the safetensors header


@dataclass(frozen=True)
class PretrainingConfig:
    """The settings of `pretrain`.

    Attributes:
        epochs: The number of epochs. The default is 8 to 20, depending on the number of images.
        holdout_fraction: The fraction of each class's training images that the model never sees. If it is above 0,
            the test split that a client would hold out is removed first.
        seed: Determines the initial weights, the order of the samples and their augmentation.
        device: The torch device. The default is CUDA if it is available.
    """

    epochs: int | None = None
    holdout_fraction: float = 0.0
    seed: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_range("epochs", self.epochs, 1)
        check_range("holdout_fraction", self.holdout_fraction, 0, 1, open_high=True)


def pretrain(
    data: DataSource,
    output_directory: Path,
    config: PretrainingConfig | None = None,
    progress: Progress = ignore_progress,
) -> float | None:
    """Train a classifier on `data`, and write it to `output_directory`.

    Images of up to 16 pixels a side, such as the digits, get a small network and are never flipped. Larger ones are
    scaled to 32 pixels for a ResNet-18, and are flipped only if that preserves their class.

    Args:
        data: The data set, as `load_dataset` takes it.
        output_directory: A new or empty directory.
        config: The settings. None selects the defaults.
        progress: Receives the number of completed steps.

    Returns:
        The accuracy on the test split, or None if there is none.

    Raises:
        InputError: `data` is invalid, or `output_directory` is unusable, locked or on a full disk.
        SaltError: The model was trained, but had to be saved in another directory, which the message names.
    """
    config = config or PretrainingConfig()
    validate_output_directory(output_directory)
    configure_malloc()
    device = select_device(config.device)
    dataset = load_dataset(data)
    train, test = load_pretraining_data(dataset, config.holdout_fraction)
    preprocessing = _fit_preprocessing(train.images)
    is_small = preprocessing.input_size == SMALL_INPUT_SIZE
    architecture = SMALL_RESNET if is_small else CIFAR_RESNET18
    use_flips = not is_small and is_flip_invariant(train.images, train.labels)
    network = _build_seeded_network(architecture, len(dataset.classes), config.seed, device)
    model = Model(output_directory.name, network, preprocessing, dataset.classes)
    model_bytes = sum(tensor.nbytes for tensor in network.state_dict().values()) + _METADATA_BYTES
    thread_divisor = torch.get_num_threads() if is_small else 1  # the small network is fastest on one thread
    with lock_output(output_directory):
        validate_output_directory(output_directory)  # another run may have written it while the data were read
        with reserve_space(output_directory, model_bytes), limit_torch_threads(thread_divisor):
            _train_network(model, train, config, use_flips=use_flips, progress=progress)
        save_or_recover(output_directory, lambda directory: write_model_directory(directory, model, architecture))
    return _evaluate_accuracy(model, test) if len(test) else None


def _fit_preprocessing(pixels: NDArray[np.uint8]) -> Preprocessing:
    """Return the preprocessing with the size of `pixels`, and the mean and std of an even subsample."""
    stride = math.ceil(len(pixels) / _MAX_STATISTICS_IMAGES)
    colors = pixels[::stride].reshape(-1, 3) / 255
    mean = colors.mean(axis=0).round(4)
    std = (colors.std(axis=0) + 1e-4).round(4)
    return Preprocessing((3, *pixels.shape[1:3]), tuple(mean.tolist()), tuple(std.tolist()))


def _build_seeded_network(architecture: str, class_count: int, seed: int, device: torch.device) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = build_network(architecture, class_count)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _train_network(
    model: Model, train: DataSplit, config: PretrainingConfig, *, use_flips: bool, progress: Progress
) -> None:
    use_muon = len(train) >= MUON_MIN_SAMPLES
    default_epochs = min(max(round(_TARGET_SAMPLE_COUNT / len(train)), _MIN_DEFAULT_EPOCHS), _MAX_DEFAULT_EPOCHS)
    epoch_count = config.epochs or default_epochs
    batch_count = math.ceil(len(train) / (_MUON_BATCH_SIZE if use_muon else _SGD_BATCH_SIZE))
    step_count = epoch_count * batch_count
    optimizers = _create_optimizers(model.network, use_muon=use_muon)
    compute_lr_factor = linear_warmup_decay if use_muon else _compute_sgd_lr_factor
    sample_weights = compute_sample_weights(train.labels).astype(np.float32)
    is_imbalanced = sample_weights.max() > _MAX_UNWEIGHTED_RATIO * sample_weights.min()
    rng = np.random.default_rng(config.seed)
    model.network.train()
    for epoch in range(epoch_count):
        batches = np.array_split(rng.permutation(len(train)), batch_count)
        for step, indices in enumerate(batches, start=epoch * batch_count):
            flip_mask = use_flips & ((indices + epoch) % 2 == 1)
            random_values = rng.random((len(indices), RANDOM_VALUES_PER_IMAGE))
            pixels = augment_images(train.images[indices], random_values, flip_mask=flip_mask)
            _compute_gradients(model, pixels, train.labels[indices], sample_weights[indices] if is_imbalanced else None)
            step_optimizers(optimizers, compute_lr_factor(step, step_count))
            progress("Pretraining", step + 1, step_count)
    model.network.eval()


def _create_optimizers(network: nn.Module, *, use_muon: bool) -> list[torch.optim.Optimizer]:
    if use_muon:
        return create_muon_optimizers(network, 0.08, 0.1, select_compute_dtype(_get_device(network)))
    # The demo model is trained with SGD. A change here or in its schedule would orphan the adapters of a rebuilt one.
    return [torch.optim.SGD(network.parameters(), 0.2, momentum=0.9, nesterov=True, weight_decay=5e-4)]


def _compute_sgd_lr_factor(step: int, step_count: int) -> float:
    """Return a factor that rises to 1 in the first quarter of the steps, and then falls to 0."""
    return min(4 * (step + 1), (step_count - step) * 4 / 3) / step_count


def _compute_gradients(model: Model, pixels: NDArray[np.uint8], labels: Indices, weights: Floats | None) -> None:
    """Set the network's gradients to those of the batch's mean loss, accumulated over micro-batches."""
    model.network.zero_grad()
    for indices in np.array_split(np.arange(len(labels)), math.ceil(len(labels) / MICRO_BATCH_SIZE)):
        logits = _compute_logits(model, pixels[indices])
        loss = _compute_loss(logits, labels[indices], None if weights is None else weights[indices])
        (loss * (len(indices) / len(labels))).backward()


def _compute_loss(logits: torch.Tensor, labels: Indices, weights: Floats | None) -> torch.Tensor:
    targets = torch.from_numpy(labels).to(logits.device)
    if weights is None:
        return F.cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING)
    losses = F.cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING, reduction="none")
    return (losses * torch.from_numpy(weights).to(logits.device)).mean()


def _compute_logits(model: Model, pixels: NDArray[np.uint8]) -> torch.Tensor:
    device = _get_device(model.network)
    inputs = torch.from_numpy(model.preprocessing.normalize(pixels)).to(device, memory_format=torch.channels_last)
    with torch.autocast(device.type, torch.bfloat16, enabled=select_compute_dtype(device) == torch.bfloat16):
        return model.network(inputs).float()


def _evaluate_accuracy(model: Model, test: DataSplit) -> float:
    """Return the accuracy on `test`, and log the balanced accuracy."""

    @torch.no_grad()
    def predict_labels(pixels: NDArray[np.uint8]) -> Indices:
        return _compute_logits(model, pixels).argmax(1).cpu().numpy()

    is_correct = map_in_batches(predict_labels, test.images, _EVALUATION_BATCH_SIZE) == test.labels
    log.info(
        "Balanced accuracy is %.1f%%, on test images of %d of the %d classes.",
        100 * compute_balanced_accuracy(is_correct, test.labels),
        len(np.unique(test.labels)),
        len(model.classes),
    )
    return float(is_correct.mean())


def _get_device(network: nn.Module) -> torch.device:
    return next(network.parameters()).device
