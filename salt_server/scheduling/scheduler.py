"""Assigns queued calls to the threads that run the tail.

The primary inference worker runs the predictions. Those that arrive while it is busy form its next batch, so dynamic
batching never delays a single caller. With several cores, a second one takes a batch whenever a full one is waiting.
Two training workers run all other calls, one call at a time.

While predictions keep arriving, only the primary training worker runs, which leaves half of the cores free. If the
queue is also congested, that worker runs at a 50% duty cycle: each finished batch admits another upload, whose
decryption and copies compete with predictions.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats
from salt_server.partitioning.tracing_lock import CALL_LOCK
from salt_server.scheduling.dynamic_batch import Prediction, compute_predictions
from salt_server.scheduling.fair_queue import FairQueue
from salt_server.telemetry import Telemetry

T = TypeVar("T")

TRAINING_WORKER_COUNT = 2  # one batch's Forward overlaps another's Backward

_PREDICTION_PRIORITY_SECONDS = 0.5  # how long after a prediction training still yields


@dataclass
class _Job(Generic[T]):
    """A queued call. `payload` becomes None when the call is cancelled, which frees its memory."""

    payload: T | None
    future: asyncio.Future


class Scheduler:
    """Runs calls on worker threads, and returns their results to the event loop.

    Args:
        max_batch_size: The maximum number of predictions in one dynamic batch.
        telemetry: The receiver of the batch sizes.
        is_congested: Returns whether to throttle training during predictions. A training worker calls it.
        inference_worker_count: The number of dynamic batches that may run concurrently.
    """

    def __init__(
        self,
        max_batch_size: int,
        telemetry: Telemetry,
        is_congested: Callable[[], bool],
        inference_worker_count: int = 1,
    ) -> None:
        self._max_batch_size = max_batch_size
        self._telemetry = telemetry
        self._is_congested = is_congested
        self._training_queue: FairQueue[_Job[Callable[[], Any]]] = FairQueue()
        self._prediction_queue: FairQueue[_Job[Prediction]] = FairQueue()
        self._priority_end_time = 0.0
        self._threads = [
            threading.Thread(target=self._run_inference_worker, kwargs={"is_primary": index == 0}, daemon=True)
            for index in range(inference_worker_count)
        ]
        self._threads += [
            threading.Thread(target=self._run_training_worker, kwargs={"is_primary": index == 0}, daemon=True)
            for index in range(TRAINING_WORKER_COUNT)
        ]
        for thread in self._threads:
            thread.start()

    async def submit(self, client_id: str, function: Callable[[], T], metrics: CallMetrics, model: str = "") -> T:
        """Return the result of `function`, run on a training worker in the turn of `model` and `client_id`.

        The time that `function` does not record in `metrics` itself is recorded as queue time.
        """
        with metrics.time_stage("queue"):
            return await _enqueue_and_wait(self._training_queue, client_id, model, function)

    async def predict(self, client_id: str, prediction: Prediction, metrics: CallMetrics) -> Floats:
        """Return the logits of one sample, computed in a dynamic batch.

        Args:
            client_id: The caller, for fair queuing.
            prediction: The sample.
            metrics: Receives the queue time, the decoder's time and the tail time.
        """
        self._priority_end_time = time.monotonic() + _PREDICTION_PRIORITY_SECONDS
        route = prediction.route
        max_batch_size = min(self._max_batch_size, route.split.dynamic_batch_size)
        with metrics.time_stage("queue"):
            logits, decoder_seconds, tail_seconds = await _enqueue_and_wait(
                self._prediction_queue, client_id, route.version.name, prediction, max_batch_size
            )
            metrics.seconds["codec"] += decoder_seconds
            metrics.seconds["tail"] += tail_seconds
        return logits

    def close(self) -> None:
        """Finish the queued calls, and stop the workers."""
        self._training_queue.close()
        self._prediction_queue.close()
        for thread in self._threads:
            thread.join()

    def _run_training_worker(self, is_primary: bool) -> None:
        while jobs := self._training_queue.get_batch():
            start_time = time.monotonic()
            _run_training_job(jobs.pop())  # no reference to the job's autograd graph may outlive it
            if is_primary:
                self._throttle_training(time.monotonic() - start_time)
            else:
                self._wait_until_predictions_stop()

    def _throttle_training(self, batch_seconds: float) -> None:
        """Sleep for `batch_seconds`, or until predictions stop or the queue is no longer congested."""
        end_time = time.monotonic() + batch_seconds
        while (delay := min(end_time, self._priority_end_time) - time.monotonic()) > 0 and self._is_congested():
            time.sleep(delay)

    def _wait_until_predictions_stop(self) -> None:
        while (delay := self._priority_end_time - time.monotonic()) > 0:
            time.sleep(delay)

    def _run_inference_worker(self, is_primary: bool) -> None:
        while jobs := self._prediction_queue.get_batch(wait_until_full=not is_primary):
            self._run_prediction_jobs(jobs)  # no reference to a tail may outlive its calls: its version may be removed

    def _run_prediction_jobs(self, jobs: list[_Job[Prediction]]) -> None:
        # Each payload is read once, since the event loop may clear it.
        predictions = {job.future: prediction for job in jobs if (prediction := job.payload)}
        if predictions:
            with CALL_LOCK:
                outcomes = compute_predictions([*predictions.values()], self._telemetry.dynamic_batch_size.observe)
            _complete_futures([*predictions], outcomes)


async def _enqueue_and_wait(
    queue: FairQueue[_Job[T]], client_id: str, model: str, payload: T, max_batch_size: int = 1
) -> Any:
    job = _Job(payload, asyncio.get_running_loop().create_future())
    queue.put(client_id, job, model, max_batch_size)
    try:
        return await job.future
    finally:
        job.payload = None


def _run_training_job(job: _Job[Callable[[], Any]]) -> None:
    function = job.payload
    if function is None:
        return
    try:
        with CALL_LOCK:
            result = function()
    except Exception as error:
        _complete_futures([job.future], [error])
    else:
        _complete_futures([job.future], [result])


def _complete_futures(futures: Sequence[asyncio.Future], outcomes: Sequence[Any]) -> None:
    """Set each future to its result or exception, on the event loop, which is woken only once."""

    def complete_pending_futures() -> None:
        for future, outcome in zip(futures, outcomes, strict=True):
            if not future.done():
                (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)

    futures[0].get_loop().call_soon_threadsafe(complete_pending_futures)
