"""Prepares the splits before the served one on first use, on background threads."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from salt_common.encryption.ckks import CkksMap
from salt_common.encryption.fixed_point import FixedPointMap
from salt_common.errors import InputError
from salt_common.protocol.model_info import ModelInfo, Revision
from salt_server.partitioning.affine import build_affine_map
from salt_server.partitioning.tracing_lock import PREPARATION_LOCK
from salt_server.runtime.split_builder import ServedSplit, SplitBuilder

T = TypeVar("T")


class EarlierSplits:
    """Runs each step of `builder` at most once for each split. Every method returns immediately, and is thread-safe.

    An InputError is deterministic, so it is cached too. After any other failure, the next call repeats the step.

    Attributes:
        names: The splits before the served one, in order of execution.
    """

    def __init__(self, builder: SplitBuilder) -> None:
        self.names = builder.split_names[:-1]
        self._builder = builder
        self._futures: dict[Hashable, Future] = {}
        self._lock = threading.Lock()

    def get_revisions(self, name: str) -> Future[list[Revision]]:
        """Return the future of `SplitBuilder.build_revisions`."""
        return self._start_once(("revisions", name), lambda: _run_locked(self._builder.build_revisions, name))

    def get_split(self, name: str) -> Future[ServedSplit]:
        """Return the future of `SplitBuilder.build_split`."""
        return self._start_once(("split", name), lambda: _run_locked(self._builder.build_split, name))

    def get_head(self, name: str) -> Future[tuple[ModelInfo, bytes]]:
        """Return the future of `SplitBuilder.build_head`."""

        def build_head() -> tuple[ModelInfo, bytes]:
            revisions = self.get_revisions(name)
            split = self.get_split(name).result()
            return _run_locked(self._builder.build_head, split, revisions.result(), in_subprocess=True)

        return self._start_once(("head", name), build_head)

    def get_affine_map(self, name: str) -> Future[FixedPointMap]:
        """Return the future of `build_affine_map`. `name` may also be the served split."""
        arguments = (self._builder.traced, name, self._builder.split_names[-1])
        return self._start_once(("affine", name), lambda: _run_locked(build_affine_map, *arguments))

    def get_ckks_map(self, name: str) -> Future[CkksMap]:
        """Return the future of that map's CKKS plaintexts."""
        return self._start_once(("ckks", name), lambda: CkksMap(self.get_affine_map(name).result()))

    def _start_once(self, key: Hashable, function: Callable[[], T]) -> Future[T]:
        with self._lock:
            if key not in self._futures:
                future: Future[T] = Future()
                future.set_running_or_notify_cancel()  # so that a cancelled call cannot cancel it for the others
                threading.Thread(target=self._run_step, args=(key, function, future), daemon=True).start()
                self._futures[key] = future
            return self._futures[key]

    def _run_step(self, key: Hashable, function: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(function())
        except Exception as error:
            if not isinstance(error, InputError):
                with self._lock:
                    del self._futures[key]
            future.set_exception(error)


def _run_locked(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    with PREPARATION_LOCK:
        return function(*arguments, **keywords)
