import pytest

from endo_nav.runtime.workers import BackgroundWorker, Scheduler


class DelayedWorker(BackgroundWorker):
    def submit_job(self, job, delay_frames):
        super().submit_job(job, delay_frames + 5)


class DelayedScheduler(Scheduler):
    is_real_time = True

    def create_worker(self, name, **_priority):
        return DelayedWorker(name, is_real_time=False)


@pytest.fixture
def delayed_scheduler():
    """Selects the real-time behavior, with each job's result exactly five frames late."""
    return DelayedScheduler()
