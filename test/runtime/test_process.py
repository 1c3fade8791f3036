import os
import subprocess
import sys

import pytest

from endo_nav.runtime import process

SCRIPT = """
import os, time
from endo_nav.runtime.process import RealTimePriority

idle_time_s = 0
time.monotonic = lambda: time.process_time() + idle_time_s  # independent of the machine's load
priority = RealTimePriority()
for is_busy in (False, True, False):
    priority.update_policy()
    end_time_s = time.process_time() + 0.3
    while is_busy and time.process_time() < end_time_s:
        pass
    if not is_busy:
        idle_time_s += 1
    priority.update_policy()
    print(os.sched_getscheduler(0) == os.SCHED_RR)
"""


def test_real_time_policy_is_dropped_while_cpu_utilization_is_high():
    is_real_time = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    if is_real_time[0] == "False":
        pytest.skip("this user is not permitted real-time scheduling")
    assert is_real_time == ["True", "False", "True"]


@pytest.mark.parametrize(("is_permitted", "expected_increment"), [(True, 3), (False, 8)])
def test_background_threads_start_lower_without_real_time_privileges(
    monkeypatch, is_permitted, expected_increment
):
    niceness_values = [0]
    monkeypatch.setattr(process, "_is_real_time_permitted", lambda: is_permitted)
    monkeypatch.setattr(os, "sched_setscheduler", lambda *_: None)
    monkeypatch.setattr(os, "getpriority", lambda *_: niceness_values[-1])
    monkeypatch.setattr(os, "setpriority", lambda *arguments: niceness_values.append(arguments[2]))
    for niceness in (0, 1, 2):
        process.lower_thread_priority(niceness)
    assert niceness_values[-1] == expected_increment
