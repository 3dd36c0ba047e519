"""Finds the splits of one version, by name or by fingerprint."""

import asyncio
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from salt_common.errors import InputError
from salt_common.protocol.model_info import ModelInfo
from salt_server.runtime.route import Route
from salt_server.runtime.served_model import ServedModel

T = TypeVar("T")


class SplitRouter:
    """Finds the served split or an earlier one of `model`. Use it on the event loop.

    A call waits while its split is prepared in the background, and gets the InputError of one that cannot be served.

    Attributes:
        version: The model's name and version.
        unindexed_names: The splits whose fingerprints `get_split_name` does not know yet, in order of execution.
    """

    def __init__(self, model: ServedModel) -> None:
        info = model.description
        self.model = model
        self.version = info.model_version
        self.unindexed_names = dict.fromkeys(model.earlier_splits.names)
        self._served_route = Route(model.split, version=self.version)
        self._names_by_fingerprint = dict.fromkeys(info.fingerprints, info.split)

    def get_split_name(self, fingerprint: str) -> str | None:
        """Return the indexed split that has `fingerprint`, or None."""
        return self._names_by_fingerprint.get(fingerprint)

    async def index_split(self, name: str) -> None:
        """Compute the fingerprints of the earlier split `name`."""
        for revision in await wait_for_result(self.model.earlier_splits.get_revisions(name)):
            self._names_by_fingerprint[revision.fingerprint] = name
        self.unindexed_names.pop(name, None)

    async def describe_split(self, name: str) -> ModelInfo:
        """Return the metadata of the split `name`, or of the served split if `name` is empty.

        Raises:
            InputError: The server does not answer at that split.
        """
        served_info = self.model.description
        name = served_info.resolve_split_name(name or served_info.split)
        if name == served_info.split:
            return served_info
        model_info, _ = await wait_for_result(self.model.earlier_splits.get_head(name))
        await self.index_split(name)
        return replace(model_info, model=served_info.model, version=served_info.version)

    async def get_head(self, name: str) -> bytes:
        """Return the ONNX file of the head of the split `name`."""
        if name == self.model.description.split:
            return self.model.head
        _, head_onnx = await wait_for_result(self.model.earlier_splits.get_head(name))
        return head_onnx

    async def get_route(self, name: str) -> Route:
        """Return the route of features at the split `name`."""
        if name == self.model.description.split:
            return self._served_route
        return Route(await wait_for_result(self.model.earlier_splits.get_split(name)), version=self.version)


async def wait_for_result(future: Future[T]) -> T:
    """Return the result of a step of `EarlierSplits`, or raise its error."""
    try:
        return future.result() if future.done() else await asyncio.wrap_future(future)
    except InputError as error:
        raise InputError(str(error)) from error.with_traceback(None)  # a cached error's traceback grows with each call
