import av
import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.geometry.camera import CameraCalibration, PinholeCamera
from endo_nav.geometry.frames import SECOND_NS
from endo_nav.ingest.raw_image import RawImage
from endo_nav.ingest.scope_selector import ScopeSelector
from endo_nav.io.calibration import write_calibration
from endo_nav.runtime.errors import EndoNavError, InputError


def make_calibration(focal):
    return CameraCalibration(64, 64, PinholeCamera(focal, 32, 32, 64).K, "plumb_bob", np.zeros(5))


def get_focal_length(selector, time_s):
    pixels = av.VideoFrame(64, 64, "rgb24")
    image = RawImage(round(time_s * SECOND_NS), pixels, calibration=make_calibration(50))
    return selector.assign_calibration(image).calibration.K[0, 0]


@pytest.fixture
def create_selector(tmp_path):
    write_calibration(tmp_path / "30 deg.yaml", make_calibration(30))
    write_calibration(tmp_path / "70.yaml", make_calibration(70))

    def create_from_table(text):
        (tmp_path / "scopes.csv").write_text(text)
        selector = ScopeSelector(Settings(scopes=str(tmp_path / "scopes.csv")))
        selector.configure_source(None, is_rectified=False)
        return selector

    return create_from_table


@pytest.mark.parametrize(
    "text",
    [
        "camera,start_s\n30 deg.yaml,1.5\n70.yaml,4\n",
        "Camera,Start (s)\n30 deg.yaml,1.5\n70.yaml,4\n",
        "\ufeffStart_s;Camera\r\n1,5;30 deg.yaml\r\n4;70.yaml\r\n",
    ],
)
def test_scopes_change_at_their_times_since_the_first_frame(create_selector, text):
    selector = create_selector(text)
    times_s = (100, 101.4, 101.5, 103.9, 200)
    assert [get_focal_length(selector, time_s) for time_s in times_s] == [50, 50, 30, 30, 70]


@pytest.mark.parametrize("header", ["camera,start_s", "camera;start_s", "camera"])
def test_scopes_without_times_are_selected_in_turn(create_selector, header):
    selector = create_selector(f"{header}\n30 deg.yaml\n70.yaml\n")
    focal_lengths = [get_focal_length(selector, 0)]
    for time_s in (1, 2, 3):
        message = selector.select_next_scope()
        focal_lengths.append(get_focal_length(selector, time_s))
    assert focal_lengths == [50, 30, 70, 30]
    assert message == "the scope is now 30 deg"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("camera,start_s\n70.yaml,4\n70.yaml,2\n", "line 3: start_s is 2"),
        ("camera,start_s\nabsent.yaml,4\n", "absent.yaml"),
        ("camera,start_s\n70.yaml,1:30\n", "line 2: start_s is '1:30'"),
        ("camera,time\n70.yaml,4\n", "'time' holds numbers"),
        ('camera,start_s\n70.yaml,"1,310"\n', "thousands separator"),
        ("70.yaml,4\n", "header with the columns camera"),
    ],
)
def test_invalid_table_is_refused(create_selector, text, message):
    with pytest.raises(InputError, match=message):
        create_selector(text)


def test_next_scope_follows_the_last_timed_row(create_selector):
    selector = create_selector("camera,start_s\n30 deg.yaml,1\n70.yaml\n")
    assert [get_focal_length(selector, time_s) for time_s in (0, 2)] == [50, 30]
    selector.select_next_scope()
    assert [get_focal_length(selector, time_s) for time_s in (3, 0.5, 4)] == [70, 70, 70]


def test_next_scope_needs_a_table():
    with pytest.raises(EndoNavError, match="set 'scopes'"):
        ScopeSelector(Settings()).select_next_scope()
