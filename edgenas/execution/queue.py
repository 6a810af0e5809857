"""The submitted jobs whose results have not been recorded yet."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from edgenas.execution.jobs import Executor, Job, MeasureJob, ResultT
from edgenas.training.trainer import TrainingCallbacks

# Waits are short, because a worker that joins a cluster frees a slot without completing a job.
_POLL_INTERVAL_S = 0.5


class _PendingJob(NamedTuple):
    on_done: Callable[["Future[Any]"], object]
    is_training: bool


class JobQueue:
    """Tracks submitted jobs, and calls each job's `on_done` when its future completes.

    InlineExecutor.submit is synchronous, so with that executor no job is ever pending.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._pending: dict[Future[Any], _PendingJob] = {}

    @property
    def training_count(self) -> int:
        return sum(job.is_training for job in self._pending.values())

    @property
    def measurement_count(self) -> int:
        return len(self._pending) - self.training_count

    def submit(
        self,
        job: Job[ResultT],
        on_done: Callable[["Future[ResultT]"], object],
        callbacks: TrainingCallbacks | None = None,
    ) -> None:
        future = self.executor.submit(job, callbacks)
        self._pending[future] = _PendingJob(on_done, not isinstance(job, MeasureJob))
        if future.done():
            self._process_completed_job(0)

    def wait_for_free_trainer(self) -> None:
        """Process every completed job, and then wait until another training can start."""
        while self._process_completed_job(0):
            pass
        while self.training_count >= self.executor.trainer_count:
            self._process_completed_job(_POLL_INTERVAL_S)

    def wait_for_any(self) -> bool:
        """Wait for one job and process it. Returns False if no job was pending."""
        if not self._pending:
            return False
        while not self._process_completed_job(_POLL_INTERVAL_S):
            pass
        return True

    def wait_for_all(self) -> None:
        while self.wait_for_any():
            pass

    def _process_completed_job(self, timeout_s: float) -> bool:
        future = self.executor.wait(self._pending, timeout_s) if self._pending else None
        if future is not None:
            self._pending.pop(future).on_done(future)
        return future is not None
