"""`load_adapter` returns a usable adapter or raises a short InputError, whatever the directory holds."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import salt_client
from salt_client.artifacts.serialization import save_adapter
from salt_client.artifacts.torch_module import build_adapter_module
from salt_common.utils.documents import add_checksum
from tests.properties.mutations import call_or_reject, corrupt_bytes, mutate_arrays, mutate_document, track_outcomes

GOLDEN = Path(__file__).parent.parent / "golden" / "format-1"


@dataclass(repr=False)
class AdapterFiles:
    """An adapter directory of the current format, and its original content."""

    directory: Path
    content: bytes
    weights_content: bytes

    def load(self, content, weights_content=None):
        """Replace the files, and return the loaded adapter, or None if it is rejected."""
        (self.directory / "adapter.json").write_bytes(content)
        (self.directory / "adapter.safetensors").write_bytes(weights_content or self.weights_content)
        return call_or_reject(lambda: salt_client.load_adapter(self.directory), self.directory)

    def load_document(self, document, weights_content=None):
        return self.load(json.dumps(add_checksum(document)).encode(), weights_content)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """One with a selection readout, one with the paper's body and a linear readout, and one with no weights."""
    files = []
    for name in ("selection", "linear", "private"):
        directory = tmp_path_factory.mktemp(name)
        save_adapter(replace(salt_client.load_adapter(GOLDEN / name), head=b"not parsed on loading"), directory)
        contents = [(directory / file_name).read_bytes() for file_name in ("adapter.json", "adapter.safetensors")]
        files.append(AdapterFiles(directory, *contents))
    return files


def assert_usable(adapter):
    scores = adapter.readout(np.zeros((1, len(adapter.model.classes)), np.float32))
    assert scores.shape == (1, len(adapter.readout.classes))
    assert not np.isnan(scores).any()
    module = call_or_reject(lambda: build_adapter_module(adapter), adapter.name)
    if module is not None:
        assert module.get_numpy_state().keys() >= adapter.weights.keys()  # torch supplies a missing batch-norm counter


@pytest.fixture(scope="module")
def outcomes():
    yield from track_outcomes()


@given(st.data())
def test_mutated_document_is_rejected_or_usable(adapters, outcomes, data):
    files = data.draw(st.sampled_from(adapters))
    adapter = files.load_document(data.draw(mutate_document(json.loads(files.content))))
    outcomes["document"].add(adapter is not None)
    if adapter is not None:
        assert_usable(adapter)


@given(st.data())
def test_mutated_arrays_are_rejected_or_usable(adapters, outcomes, data):
    files = data.draw(st.sampled_from(adapters))
    weights_content = safetensors.numpy.save(data.draw(mutate_arrays(safetensors.numpy.load(files.weights_content))))
    document = json.loads(files.content)
    document["sha256"]["adapter.safetensors"] = hashlib.sha256(weights_content).hexdigest()
    adapter = files.load_document(document, weights_content)
    outcomes["arrays"].add(adapter is not None)
    if adapter is not None:
        assert_usable(adapter)


@given(st.data())
def test_corrupted_bytes_load_only_if_document_is_unchanged(adapters, data):
    files = adapters[0]
    content = data.draw(corrupt_bytes(files.content))
    try:
        is_unchanged = json.loads(content) == json.loads(files.content)
    except ValueError:
        is_unchanged = False
    assert files.load(content) is None or is_unchanged


@given(
    class_names=st.lists(st.text(st.characters(), max_size=8), min_size=3, max_size=3),
    loss_rate=st.floats(0, 1, exclude_max=True),
    noise=st.floats(0, 1e6),
    nonce=st.binary(max_size=16).map(bytes.hex),
    indent=st.sampled_from([None, 0, 4]),
)
def test_valid_document_loads_with_its_values(adapters, class_names, loss_rate, noise, nonce, indent):
    files = adapters[0]
    class_names[0] += "\udce9"  # how Python decodes a directory name that is not UTF-8
    document = json.loads(files.content) | {"nonce": nonce}
    document["readout"]["classes"] = class_names
    document["channel"] |= {"loss_rate": loss_rate, "noise": noise}
    adapter = files.load(json.dumps(add_checksum(document), indent=indent, sort_keys=True).encode())
    assert json.dumps(adapter.readout.classes) == json.dumps(class_names)
    assert (adapter.channel.loss_rate, adapter.channel.noise, adapter.nonce) == (loss_rate, noise, nonce)
