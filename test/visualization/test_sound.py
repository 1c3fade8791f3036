import os
from contextlib import closing

import numpy as np
import pytest

from endo_nav.geometry.transforms import make_transform
from endo_nav.guidance.status import AlertTone
from endo_nav.runtime.errors import InputError
from endo_nav.visualization.sound import AlertSound, synthesize_tone


@pytest.mark.parametrize(
    ("tips_mm", "expected_tone"),
    [
        ([(5, 0, 20)], AlertTone.NEAR),
        ([(10, 0, 20)], AlertTone.INSIDE),
        ([(10, 0, 20), None], AlertTone.POSE_LOST),
    ],
)
def test_tone_reaches_the_player(tmp_path, monkeypatch, monitor, tips_mm, expected_tone):
    os.mkfifo(tmp_path / "speaker")
    (tmp_path / "aplay").write_text(f"#!/bin/sh\ncat >{tmp_path}/speaker\n")
    (tmp_path / "aplay").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for tip_mm in tips_mm:
        T_ct_tip = tip_mm and make_transform(np.eye(3), np.array(tip_mm) / 1000)
        monitor.update_tool(0.0, "drill", T_ct_tip, 0.5)
    expected_content = synthesize_tone(expected_tone)
    with (tmp_path / "speaker").open("r+b", buffering=0) as speaker, closing(AlertSound()) as sound:
        sound.update_state(monitor.get_state(0.0))
        assert speaker.read(1024) == expected_content[:1024]


def test_missing_player_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="alsa-utils"):
        AlertSound()
