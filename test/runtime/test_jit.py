import os
import shutil
import subprocess
import sys
from pathlib import Path

from endo_nav.runtime import jit

HEADER = "from endo_nav.runtime.jit import jit_nogil\n"
CALLEE = HEADER + "\n@jit_nogil\ndef add_offset(x):\n    return x + {offset}\n"
CALLER = (
    HEADER + "from endo_nav.callee import add_offset\n"
    "\n@jit_nogil\ndef call_kernel(x):\n    return add_offset(x)\n"
)
PROGRAM = """
from endo_nav.caller import call_kernel
from endo_nav.runtime.jit import hash_kernel_sources
print(call_kernel(0), len(call_kernel.stats.cache_hits), hash_kernel_sources())
"""


def test_cached_kernel_is_recompiled_when_a_callee_in_another_module_changes(tmp_path):
    package = tmp_path / "endo_nav"
    (package / "runtime").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(Path(jit.__file__), package / "runtime")
    (package / "caller.py").write_text(CALLER)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(tmp_path)}

    def run_program(offset):
        (package / "callee.py").write_text(CALLEE.format(offset=offset))
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    first, cached, changed = (run_program(offset) for offset in (1, 1, 101))
    assert first[:2] == ["1", "0"]
    assert cached == ["1", "1", first[2]]
    assert changed[:2] == ["101", "0"]
    assert changed[2] != first[2]
