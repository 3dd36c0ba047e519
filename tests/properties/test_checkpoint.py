"""A checkpoint restores a consistent state or raises a short InputError, whatever the file holds."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

import salt_client
from salt_client.training.checkpoint import Checkpoint
from salt_client.training.checkpoint_file import hash_tensors
from salt_client.training.early_stopping import EarlyStopping
from salt_client.training.trainer import Trainer
from salt_common.utils.documents import add_checksum
from tests.properties.mutations import call_or_reject, corrupt_bytes, mutate_arrays, mutate_document, track_outcomes


@dataclass(repr=False)
class FinishedRun:
    """The trainer of a real run, and the original content of its checkpoint."""

    trainer: Trainer
    path: Path
    content: bytes
    document: dict
    arrays: dict

    def restore(self, content):
        """Restore the trainer from `content`. Return the restored EarlyStopping, or None if it is rejected."""

        def read_and_restore():
            checkpoint = Checkpoint(self.path)
            checkpoint.verify_signature(self.document["identity"])
            stopping = EarlyStopping(self.trainer.settings.patience, self.trainer.settings.loss_tolerance)
            checkpoint.restore(self.trainer, stopping)
            return stopping

        self.path.write_bytes(content)
        return call_or_reject(read_and_restore, self.path)

    def assert_consistent(self, stopping):
        assert len(stopping.history) == self.trainer.settings.epochs
        assert len(self.trainer.cost.step_metrics) == self.trainer.total_step_count
        assert isinstance(stopping.should_stop, bool)
        self.trainer.modules.load_state_dict(stopping.best_weights)


def serialize_checkpoint(document, arrays):
    """Return a checkpoint whose metadata checksum is valid."""
    return safetensors.numpy.save(arrays, {"salt": json.dumps(add_checksum(document))})


@pytest.fixture(scope="module")
def finished_run(address, fast_recipe, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "run.checkpoint"
    trainers = []
    original_save = Checkpoint.save

    def save_and_record(checkpoint, trainer, stopping):
        trainers.append(trainer)
        original_save(checkpoint, trainer, stopping)

    with pytest.MonkeyPatch.context() as patch, salt_client.connect(address, device="cpu") as model:
        patch.setattr(Checkpoint, "save", save_and_record)
        recipe = replace(fast_recipe, epochs=1, depth=1, width=1)
        salt_client.train(model, "digits", classes=["3", "5"], recipe=recipe, checkpoint=path)
    with safetensors.safe_open(path, "np") as file:
        document = json.loads(file.metadata()["salt"])
    return FinishedRun(trainers[-1], path, path.read_bytes(), document, safetensors.numpy.load(path.read_bytes()))


@pytest.fixture(scope="module")
def outcomes():
    yield from track_outcomes()


def get_layout(arrays):
    """Return each array's dtype and shape, except for run/teaching, whose row count the settings do not fix."""
    return {name: (array.dtype, array.shape) for name, array in arrays.items() if name != "run/teaching"}


@given(st.data())
def test_mutated_metadata_is_rejected_or_consistent(finished_run, outcomes, data):
    identity = finished_run.document["identity"]
    if data.draw(st.booleans()):
        document = data.draw(mutate_document(finished_run.document))
    else:  # most keys are in the identity, so half of the inputs keep it
        document = data.draw(mutate_document(finished_run.document | {"identity": None})) | {"identity": identity}
    stopping = finished_run.restore(serialize_checkpoint(document, finished_run.arrays))
    outcomes["metadata"].add(stopping is not None)
    if stopping is not None:
        assert document["identity"] == identity
        finished_run.assert_consistent(stopping)


@given(st.data())
def test_mutated_tensors_are_rejected_or_consistent(finished_run, outcomes, data):
    arrays = data.draw(mutate_arrays(finished_run.arrays))
    digest = hash_tensors({name: torch.from_numpy(array.copy()) for name, array in arrays.items()})
    stopping = finished_run.restore(serialize_checkpoint(finished_run.document | {"sha256": digest}, arrays))
    outcomes["tensors"].add(stopping is not None)
    if stopping is not None:
        assert get_layout(arrays) == get_layout(finished_run.arrays)
        for name, tensor in finished_run.trainer.modules.state_dict().items():
            np.testing.assert_array_equal(tensor, arrays[f"learner/{name}"])
        finished_run.assert_consistent(stopping)


def test_unchanged_bytes_restore(finished_run):
    finished_run.assert_consistent(finished_run.restore(finished_run.content))


@given(st.data())
def test_corrupted_bytes_restore_only_if_content_is_unchanged(finished_run, data):
    if finished_run.restore(data.draw(corrupt_bytes(finished_run.content))) is not None:
        with safetensors.safe_open(finished_run.path, "np") as file:
            assert json.loads(file.metadata()["salt"]) == finished_run.document
        np.testing.assert_equal(safetensors.numpy.load_file(finished_run.path), finished_run.arrays)
