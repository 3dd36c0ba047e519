"""Builds the objects that training needs, for `train`, `measure_latency`, the benchmarks and the experiments."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from salt_client.data.image_store import ImageStore
from salt_client.data.preparation import DataSplits
from salt_client.defenses.norms import compute_feature_rms
from salt_client.evaluation.evaluator import Evaluator
from salt_client.inference.split_model import SplitModel
from salt_client.nn.adapters import Adapter, build_adapter
from salt_client.nn.adversary import InversionAdversary
from salt_client.nn.readout import ReadoutModule
from salt_client.nn.transform import create_reconstruction_function
from salt_client.remote.backend import TailBackend
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform_client import TransformTailClient
from salt_client.training.feature_cache import FeatureCache
from salt_client.training.recipe import Recipe
from salt_client.training.settings import TrainingSettings
from salt_client.training.trainer import TrainableModules, Trainer, TrainingData
from salt_common.data.preprocessing import Preprocessing
from salt_common.nn.devices import limit_torch_threads, select_compute_dtype, select_device
from salt_common.utils.progress import Progress, ignore_progress


def create_tail_client(
    model: SplitModel, recipe: Recipe, *, nonce: str | None = None, check_noise: bool = True
) -> TailClient:
    """Return a client with the defenses of `model` and the codecs of `recipe`. See `create_training_client`."""
    return model.create_training_client(
        codecs=recipe.codecs,
        clip=recipe.clip,
        rescale=recipe.rescale,
        check_gradients=recipe.check_gradients,
        nonce=nonce,
        check_noise=check_noise,
    )


def create_teacher_client(tail_client: TailClient) -> TailClient:
    """Return the client of the teacher pass, which drops nothing and uses the training codec."""
    return replace(
        tail_client,
        channel=replace(tail_client.channel, loss_rate=0),
        codecs=replace(tail_client.codecs, prediction=tail_client.codecs.training),
    )


def create_feature_cache(
    model: SplitModel, images: ImageStore, recipe: Recipe, seed: int, preprocessing: Preprocessing | None = None
) -> FeatureCache:
    """Return a cache of the output of `model`'s head. `preprocessing` defaults to the model's."""
    dtype = select_compute_dtype(select_device(model.device)) if recipe.reduced_precision else torch.float32
    preprocessing = preprocessing or model.description.preprocessing
    return FeatureCache(model.head_function, model.feature_shape, images, preprocessing, seed, dtype)


def create_evaluator(
    tail_client: TailClient,
    feature_cache: FeatureCache,
    splits: DataSplits,
    progress: Progress = ignore_progress,
    balanced: bool = False,
) -> Evaluator:
    """Return an evaluator of the unadapted features in `feature_cache`."""
    return Evaluator(tail_client, splits, feature_cache.get_features, progress, balanced, _limit_threads)


def create_adapter(model: SplitModel, recipe: Recipe, seed: int) -> Adapter:
    """Return a newly initialized adapter on the model's device. Nothing in it depends on the user's images."""
    model_info = model.description
    slim_options: dict[str, Any] = {}
    if recipe.architecture == "slim":
        slim_options["scale"] = compute_feature_rms(model_info.feature_norm, model_info.feature_shape)
        slim_options["rectify"] = recipe.output_relu and _is_head_rectified(model)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        adapter = build_adapter(
            model_info.feature_shape,
            form=recipe.form,
            body=recipe.architecture,
            depth=recipe.depth,
            width=recipe.width,
            **slim_options,
        )
    return adapter.to(select_device(model.device), memory_format=torch.channels_last)  # type: ignore[call-overload]


def create_trainer(
    model: SplitModel,
    backend: TailBackend,
    data: TrainingData,
    readout: ReadoutModule,
    settings: TrainingSettings,
    adapter: Adapter | None = None,
) -> Trainer:
    """Return a trainer of `readout` and `adapter`, which defaults to a new adapter for `model`."""
    if adapter is None:
        adapter = create_adapter(model, settings, settings.seed)
    adversary = _create_adversary(model, backend, settings) if settings.adversary_weight else None
    modules = TrainableModules(adapter, readout.to(select_device(model.device)), adversary)
    return Trainer(modules, backend, data, settings)


def _create_adversary(model: SplitModel, backend: TailBackend, settings: TrainingSettings) -> InversionAdversary:
    model_info = model.description
    device = select_device(model.device)
    transform = backend.transform if isinstance(backend, TransformTailClient) else None
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        adversary = InversionAdversary(
            model_info.feature_shape,
            model_info.preprocessing.input_size,
            compute_feature_rms(model_info.feature_norm, model_info.feature_shape),
            settings.adversary_weight,
            create_reconstruction_function(transform, device, rounding=True),
        )
    return adversary.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@contextmanager
def _limit_threads() -> Iterator[None]:
    """Share the cores between concurrent batches. The idle threads of NumPy's BLAS would spin."""
    with limit_torch_threads(2), _get_thread_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_thread_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _is_head_rectified(model: SplitModel) -> bool:
    """Return whether the head's output for random input is non-negative, as it is after a ReLU."""
    inputs = np.random.default_rng(0).standard_normal((2, *model.description.preprocessing.input_size), np.float32)
    return bool(model.head_function(inputs).min() >= 0)
