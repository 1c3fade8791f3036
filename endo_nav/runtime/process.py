"""Process-wide settings: thread pools, the allocator, garbage collection and scheduling."""

import ctypes
import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import cv2
import psutil
from threadpoolctl import threadpool_limits

# Parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MAX_NICENESS = 19
_UNPRIVILEGED_BASE_NICENESS = 5
_MMAP_THRESHOLD_BYTES = 16_000_000
_TRIM_THRESHOLD_BYTES = 48_000_000
# With these, glibc reuses freed image buffers in another program too.
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(_MMAP_THRESHOLD_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(_TRIM_THRESHOLD_BYTES),
}


def configure_process() -> None:
    """Configure this process for one thread a stage. Only entry points call this."""
    cv2.setNumThreads(1)
    threadpool_limits(1, "blas")
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")  # read when torch is imported
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    sys.setswitchinterval(0.0005)  # bounds how long a worker withholds the GIL from tracking
    # Few arenas, which reuse freed image buffers instead of mapping new pages for each frame.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 2)
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def count_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0))


def freeze_gc() -> None:
    """Exempt all existing objects from garbage collection. Only entry points call this.

    Scanning the libraries' objects would take several frame periods and copy forked pages.
    """
    gc.freeze()
    gc.set_threshold(2000)


def release_memory() -> None:
    """Return the heap's free pages to the operating system."""
    ctypes.CDLL(None).malloc_trim(0)


def measure_memory_mb(process: psutil.Process | None = None) -> float:
    """Return the proportional set size of `process` (default: this one), or 0 if it has ended."""
    try:
        return float((process or psutil.Process()).memory_full_info().pss) / 2**20
    except psutil.Error:
        return 0.0


@cache
def _is_real_time_permitted() -> bool:
    with ThreadPoolExecutor(1) as executor:
        job = executor.submit(os.sched_setscheduler, 0, os.SCHED_RR, os.sched_param(1))
    return job.exception() is None


def lower_thread_priority(niceness: int, may_preempt: bool = False) -> None:
    """Add `niceness` to the calling thread. If it is not 0, the thread never preempts on waking.

    Keep `niceness` low for a thread that shares the GIL with one that matters: on a busy machine,
    it is preempted while it holds the GIL, for about 10 ms at 9 and 100 ms at 15.

    `may_preempt` allows preemption, for threads that hand the GIL to each other many times a frame:
    on a busy machine, each handover would wait for the end of another thread's time slice.

    Without real-time privileges, only weights favor tracking, so all such threads start lower.
    """
    if not niceness:
        return
    thread_id = threading.get_native_id()
    policy = os.SCHED_OTHER if may_preempt else os.SCHED_BATCH
    os.sched_setscheduler(thread_id, policy, os.sched_param(0))
    base_niceness = os.getpriority(os.PRIO_PROCESS, thread_id)
    if not _is_real_time_permitted():
        base_niceness = max(base_niceness, _UNPRIVILEGED_BASE_NICENESS)
    os.setpriority(os.PRIO_PROCESS, thread_id, min(base_niceness + niceness, _MAX_NICENESS))


class RealTimePriority:
    """Gives SCHED_RR to this process's threads of normal priority, if the user is permitted.

    They return to SCHED_OTHER while they use more than `max_cpu_utilization` of one core, so that
    an input that is too fast cannot starve the rest of the machine.
    """

    def __init__(self, max_cpu_utilization: float = 0.7) -> None:
        self._max_cpu_utilization = max_cpu_utilization
        self._cpu_times_s: dict[int, float] = {}
        self._update_time_s = time.monotonic()

    def update_policy(self, requested: bool = True) -> None:
        """Measure the CPU use since the last call and set the policy. Call about once a second."""
        cpu_times_s = {}
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                if os.sched_getscheduler(thread.id) != os.SCHED_BATCH:
                    cpu_times_s[thread.id] = thread.user_time + thread.system_time
        used_s = sum(
            cpu_time_s - self._cpu_times_s.get(thread_id, cpu_time_s)
            for thread_id, cpu_time_s in cpu_times_s.items()
        )
        elapsed_s = time.monotonic() - self._update_time_s
        is_real_time = requested and used_s <= self._max_cpu_utilization * elapsed_s
        self._cpu_times_s = cpu_times_s
        self._update_time_s = time.monotonic()
        policy, priority = (os.SCHED_RR, 1) if is_real_time else (os.SCHED_OTHER, 0)
        for thread_id in cpu_times_s:
            with suppress(PermissionError, ProcessLookupError):
                if os.sched_getscheduler(thread_id) != os.SCHED_BATCH:
                    os.sched_setscheduler(thread_id, policy, os.sched_param(priority))
