"""Background jobs, and the schedulers that decide when their results are applied."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from endo_nav.runtime.process import lower_thread_priority


class BackgroundWorker[Result]:
    """Runs one job at a time on its own thread. Create it with `Scheduler.create_worker`."""

    def __init__(
        self, name: str, is_real_time: bool, niceness: int = 0, may_preempt: bool = False
    ) -> None:
        self._executor = ThreadPoolExecutor(
            max_workers=1,
            thread_name_prefix=name,
            initializer=lower_thread_priority,
            initargs=(niceness if is_real_time else 0, may_preempt),
        )
        self._is_real_time = is_real_time
        self._future: Future[Result] | None = None
        self._remaining_frames = 0

    @property
    def is_idle(self) -> bool:
        """Whether the last submitted job's result has been collected."""
        return self._future is None

    def submit_job(self, job: Callable[[], Result], delay_frames: int) -> None:
        """Start `job`. Without real time, call number `delay_frames` of `poll_result` gets it."""
        assert self.is_idle
        self._future = self._executor.submit(job)
        self._remaining_frames = delay_frames

    def enqueue_job[Other](self, job: Callable[[], Other]) -> Future[Other]:
        """Run `job` on the same thread after the current one, independently of `poll_result`."""
        return self._executor.submit(job)

    def poll_result(self) -> Result | None:
        """Return the job's result if it is due. Call once a frame."""
        if self._future is None:
            return None
        self._remaining_frames -= 1
        is_due = self._future.done() if self._is_real_time else self._remaining_frames <= 0
        return self.wait_for_result() if is_due else None

    def wait_for_result(self) -> Result | None:
        """Block until the job has ended and return its result, or None if there is no job."""
        future = self._future
        self._future = None
        return None if future is None else future.result()

    def close(self) -> None:
        """Wait for all jobs and end the thread."""
        self._executor.shutdown()


class Scheduler:
    """Creates the workers of a pipeline."""

    is_real_time: bool

    def create_worker[Result](
        self, name: str, niceness: int = 0, may_preempt: bool = False
    ) -> BackgroundWorker[Result]:
        """The worker's thread calls lower_thread_priority, in real time only."""
        return BackgroundWorker(name, self.is_real_time, niceness, may_preempt)


class FixedDelayScheduler(Scheduler):
    """Applies a result a fixed number of frames after its job began, so runs are deterministic."""

    is_real_time = False


class RealTimeScheduler(Scheduler):
    """Applies a result at the first frame after it is ready, so frames never wait for a job."""

    is_real_time = True


def prefetch_items[Item](items: Iterator[Item], prefetch_count: int) -> Iterator[Item]:
    """Yield `items`, producing up to `prefetch_count` of them in advance on another thread."""
    with ThreadPoolExecutor(1, "prefetch") as executor:
        futures = deque(executor.submit(next, items, None) for _ in range(prefetch_count))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
