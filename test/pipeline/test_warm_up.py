import subprocess

import pytest

from endo_nav.pipeline import warm_up
from endo_nav.runtime.errors import EndoNavError


def test_failed_compilation_is_reported(tmp_path, monkeypatch):
    failure = subprocess.CompletedProcess([], 1, "", "Traceback\nOSError: No space left\n")
    monkeypatch.setattr(warm_up, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failure)
    with pytest.raises(EndoNavError, match="status 1: OSError: No space left"):
        warm_up.ensure_compiled()
