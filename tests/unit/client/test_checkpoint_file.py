"""The checkpoint's container format."""

from salt_client.training.checkpoint_file import CheckpointMetadata, read_checkpoint, write_checkpoint


def test_checkpoint_with_only_a_nonce_round_trips(tmp_path):
    write_checkpoint(tmp_path / "checkpoint", CheckpointMetadata({"seed": 0}, "abc123"), {})
    metadata, tensors = read_checkpoint(tmp_path / "checkpoint")
    assert (metadata.signature, metadata.nonce, tensors) == ({"seed": 0}, "abc123", {})
