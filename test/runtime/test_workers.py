from threading import Event

from endo_nav.runtime.workers import FixedDelayScheduler, RealTimeScheduler, prefetch_items


def test_fixed_delay_result_arrives_at_its_frame():
    worker = FixedDelayScheduler().create_worker("test")
    worker.submit_job(lambda: "result", delay_frames=3)
    worker.enqueue_job(lambda: None).result()
    assert [worker.poll_result() for _ in range(4)] == [None, None, "result", None]
    worker.close()


def test_real_time_result_arrives_when_it_is_ready():
    worker = RealTimeScheduler().create_worker("test")
    release = Event()
    worker.submit_job(release.wait, delay_frames=1)
    assert [worker.poll_result() for _ in range(3)] == [None, None, None]
    release.set()
    worker.enqueue_job(lambda: None).result()
    assert worker.poll_result() is True
    assert worker.is_idle
    worker.close()


def test_prefetch_keeps_the_order():
    assert list(prefetch_items(iter(range(10)), 3)) == list(range(10))
