"""Checked by mypy, and never run. If a lazy public name became Any, its unused ignore comment would be an error."""

import salt_client


def misuse_public_names(model: salt_client.SplitModel) -> None:
    salt_client.connect(50051)  # type: ignore[arg-type]
    salt_client.train(model).save()  # type: ignore[call-arg]
    salt_client.conect("localhost:50051")  # type: ignore[attr-defined]
