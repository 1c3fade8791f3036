import re
import subprocess
import sys
from pathlib import Path

from endo_nav.evaluation.trajectory_metrics import evaluate_run

EXAMPLE_PATH = Path(__file__).parents[1] / "docs" / "example.py"
# Runs the example in a process that no entry point has configured.
SCRIPT = """
import gc, os, runpy, sys
import cv2, torch

def get_process_state():
    return (
        cv2.getNumThreads(), torch.get_num_threads(), sys.getswitchinterval(), gc.get_threshold(),
        gc.get_freeze_count(), os.getpriority(os.PRIO_PROCESS, 0), os.getenv("OMP_NUM_THREADS"),
    )

cv2.setNumThreads(2)
torch.set_num_threads(2)
expected = get_process_state()
runpy.run_path(sys.argv.pop(1))
assert get_process_state() == expected, (get_process_state(), expected)
"""


def test_example_navigates_and_leaves_its_process_unchanged(tmp_path, phantom):
    argv = [sys.executable, "-c", SCRIPT, EXAMPLE_PATH, phantom, tmp_path]
    stdout = subprocess.check_output(argv, text=True)
    assert re.search(r"\+/- [01]\.\d mm\n14\d poses.*\nregistered", stdout)
    assert evaluate_run(tmp_path, phantom)["live_error_pct_of_path"] < 0.6
