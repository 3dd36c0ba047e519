"""All that test_golden.py needs beyond the documented API. After a rename, update this module and not the tests."""

from dataclasses import replace

import numpy as np

import salt_client
from salt_client.artifacts.serialization import save_adapter
from salt_client.defenses.prf import create_keyed_prf
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.models.directory import write_model_directory
from salt_server.models.loading import load_model
from tests.support.commands import run_command as run_command
from tests.support.commands import start_server_process

start_server = start_server_process


def create_checkpoint_recipe():
    """Return the recipe that wrote the golden checkpoints: format 1's default, made small and reproducible."""
    return replace(
        salt_client.DEFAULT,
        epochs=5,
        width=8,
        codecs=salt_client.EXACT,
        reduced_precision=False,
        fallback_to_baseline=False,
        label_epsilon=3.0,
    )


def decode_tensor(message, shape):
    """Return the array of the given `shape` that a serialized Tensor holds."""
    return tensors.unpack(pb.Tensor.FromString(message), shape[1:], shape[0])


def compute_prf(key, inputs, label, count):
    """Return `count` uint32 values for each row of `inputs`, which are lists of bytes."""
    return create_keyed_prf(key)(np.array(inputs, np.uint8), label, count)


def compute_fingerprint(model_directory, split):
    return load_model(model_directory).compute_format_1_fingerprint(split)


def rewrite_model(model_directory, output_directory):
    """Load a small_resnet model directory, and save it as `pretrain` does."""
    write_model_directory(output_directory, load_model(model_directory), "small_resnet")


def rewrite_adapter(adapter_directory, output_directory):
    """Load an adapter, and save it as `train` does."""
    save_adapter(salt_client.load_adapter(adapter_directory), output_directory)
