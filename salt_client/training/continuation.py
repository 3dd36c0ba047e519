"""What a run takes over from the adapter that it continues."""

import hashlib
import logging
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy
import torch

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.artifacts.torch_module import build_adapter_module
from salt_client.data.split_history import Digests, SplitHistory
from salt_client.inference.split_model import SplitModel
from salt_client.nn.adapters import Adapter
from salt_client.nn.transform import TorchTransform
from salt_client.training.input_normalization import Normalization
from salt_client.training.recipe import PAPER, Recipe
from salt_common.data.class_names import match_names
from salt_common.data.dataset import Dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_common.utils.listing import format_list

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Continuation:
    """The `adapter` that a run starts from."""

    adapter: SavedAdapter

    @property
    def history(self) -> SplitHistory:
        """The split of each image that earlier runs used."""
        return SplitHistory(self.adapter.training_digests, self.adapter.validation_digests, self.adapter.test_digests)

    @property
    def normalization(self) -> Normalization | None:
        """The adapter's contrast normalization, if it has one."""
        own, served = (
            Normalization(preprocessing.mean, preprocessing.std)
            for preprocessing in (self.adapter.preprocessing, self.adapter.model.preprocessing)
        )
        return None if own == served else own

    @property
    def is_split_early(self) -> bool:
        """Whether the adapter's split was selected to limit the device's compute."""
        return bool((self.adapter.training or {}).get("is_split_early"))

    def compute_digest(self) -> str:
        """Return a digest that identifies the adapter in the signature of a checkpoint."""
        arrays = {name: np.array(array, order="C") for name, array in self.adapter.weights.items()}
        digest = hashlib.sha256(safetensors.numpy.save(arrays | {"trained_on": self.adapter.training_digests}))
        if self.adapter.transform:
            digest.update(self.adapter.transform.encoder.to_bytes())
        return digest.hexdigest()

    def check_dataset(self, dataset: Dataset, allow_missing_classes: bool) -> None:
        """Raise InputError if a run on `dataset` would forget a class, or could test on the adapter's own images."""
        adapter = self.adapter
        indices = match_names(adapter.classes, dataset.classes)
        missing = [name for name, index in zip(adapter.classes, indices, strict=True) if index is None]
        if missing and not allow_missing_classes:
            raise InputError(
                f"{dataset.name} lacks classes of {adapter.name}: {format_list(missing, repr)}.\n"
                "Give the earlier images together with the new ones, or list the classes to keep in --classes."
            )
        if not len(adapter.training_digests) and not len(dataset.test):
            raise InputError(
                f"{adapter.name} is an export, which does not record its training images.\n"
                "Give the directory that train wrote, or put the test images in test/."
            )

    def select_model(self, model: SplitModel, recipe: Recipe) -> SplitModel:
        """Return `model` at the adapter's split, with the adapter's defenses. Its drops apply unless `model` has some.

        Raises:
            InputError: `recipe` names another split.
            ModelMismatchError: The server's model has no such features.
        """
        adapter = self.adapter
        model = model.select_for_model_change(adapter)
        if recipe.split is not None and model.description.resolve_split_name(recipe.split) != adapter.model.split:
            raise InputError(f"{adapter.name} is split at {adapter.model.split}, not {recipe.split}. Omit --split.")
        channel = model.tail_client.channel.inherit_settings(adapter.channel)
        return SplitModel(replace(model.tail_client, channel=channel), model.custom_head, model.device)

    def adjust_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the adapter's architecture, and with each of its defenses that `recipe` leaves off.

        Raises:
            InputError: `recipe` is the paper's, and the adapter does not have the paper's architecture.
        """
        adapter = self.adapter
        if recipe.name == PAPER.name and (adapter.architecture or {}).get("body") != PAPER.architecture:
            raise InputError(
                f"{adapter.name} does not have the architecture of --recipe paper. Omit --recipe or --init-adapter."
            )
        recipe = replace(
            recipe,
            clip=recipe.clip or bool(adapter.channel.noise and adapter.channel.cap),
            label_epsilon=recipe.label_epsilon or adapter.transmission_stats.label_epsilon,
            hide_labels=recipe.hide_labels or adapter.transmission_stats.hides_labels,
            adversary_weight=recipe.adversary_weight or (adapter.training or {}).get("adversary_weight", 0.0),
            decorrelation=recipe.decorrelation or (adapter.training or {}).get("decorrelation", 0.0),
        )
        if adapter.architecture is None:
            return recipe
        sizes = {key: adapter.architecture[key] for key in ("form", "depth", "width")}
        # The unadapted model would be a worse teacher than the adapter that it trains.
        return replace(recipe, architecture=adapter.architecture["body"], distillation_weight=0.0, **sizes)

    def warn_of_label_leakage(self, classes: tuple[str, ...], label_epsilon: float | None) -> None:
        """Warn if randomized response gives the earlier images other labels than those that the server has seen."""
        earlier_epsilon = self.adapter.transmission_stats.label_epsilon
        if label_epsilon and (classes, label_epsilon) != (self.adapter.classes, earlier_epsilon):
            log.warning(
                "%s had other classes or another --label-epsilon, so ε = %g does not cover its training labels.",
                self.adapter.name,
                label_epsilon,
            )

    def get_preprocessing(self, served: Preprocessing) -> Preprocessing:
        """Return the normalization of `served` with the adapter's resizing, on which the digests of images depend."""
        return self.adapter.preprocessing.replace_normalization(served.mean, served.std)

    def load_module(self, device: torch.device) -> Adapter | None:
        """Return a new copy of the adapter's module on `device`, or None if it has only a readout."""
        module = build_adapter_module(self.adapter)
        return module and module.to(device)

    def load_transform(self, device: torch.device, drop_rate: float) -> TorchTransform | None:
        """Return the adapter's transform, if it has one that suits `drop_rate`."""
        transform = self.adapter.transform
        if transform is None or drop_rate != self.adapter.channel.loss_rate:
            return None
        return TorchTransform(transform.encoder, transform.decoder, transform.is_redundant, device)

    def load_bottleneck(self, device: torch.device) -> TorchTransform | None:
        """Return the adapter's transform, if that is the bottleneck of a run with noise."""
        has_bottleneck = self.adapter.transmission_stats.has_bottleneck
        return self.load_transform(device, self.adapter.channel.loss_rate) if has_bottleneck else None

    def compute_new_fraction(self, digests: Digests) -> float:
        """Return the fraction of the images with `digests` that the adapter is not known to have been trained on."""
        return 1 - float(np.isin(digests, self.adapter.training_digests).mean())
