import json

import pytest

from endo_nav.pipeline.finished_run import FinishedRun
from endo_nav.runtime.errors import InputError


def test_picks_need_the_calibration_of_their_own_scope(tmp_path, phantom, registered_run_directory):
    run = FinishedRun(registered_run_directory)
    run.atlas.keyframe_states["calibration_id"][20:] += 1
    points = [{"label": label, "position": [0, 0, 0]} for label in "AB"]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    landmarks_path = tmp_path / "points.mrk.json"
    landmarks_path.write_text(json.dumps({"markups": [markup]}))
    picks_path = tmp_path / "picks.csv"
    picks_path.write_text("label,time_s,u,v\nA,0.2,200,150\nB,4.5,200,150\n")
    with pytest.raises(InputError, match="several scopes"):
        run.read_picked_fiducials(landmarks_path, picks_path, phantom / "camera.yaml")
    picks_path.write_text("label,time_s,u,v\nA,4,200,150\nB,4.5,200,150\n")
    with pytest.raises(InputError, match="used 2 scopes: give --camera"):
        run.read_picked_fiducials(landmarks_path, picks_path)
    assert len(run.read_picked_fiducials(landmarks_path, picks_path, phantom / "camera.yaml")) == 2
