import numpy as np
import pytest

from endo_nav.geometry.camera import CameraCalibration
from endo_nav.io.calibration import write_calibration
from endo_nav.runtime.errors import InputError
from endo_nav.tools.rig import read_rig

RIG_TEXT = """\
cameras:
  cam0:
    source: cam0.mp4
    calibration: camera.yaml
    position: [0.1, 0, 0]
    orientation: [0, 0, 0, 1]
tools:
  probe: {mesh: pointer, units: mm, tip: [0, 0, 0], axis: [0, 0, 1]}
"""


@pytest.fixture
def read_rig_text(tmp_path):
    K = np.array([[900, 0, 640], [0, 900, 360], [0, 0, 1.0]])
    calibration = CameraCalibration(1280, 720, K, "plumb_bob", np.zeros(5))
    write_calibration(tmp_path / "camera.yaml", calibration)

    def read_text(text):
        (tmp_path / "rig.yaml").write_text(text)
        return read_rig(tmp_path / "rig.yaml")

    return read_text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("units: mm", "units: m", "must be 20 to 800 mm"),
        ("units: mm", "unit: mm", "unit"),
        ("cam0:", "../cam0:", "letters"),
        ("tip: [0, 0, 0]", "tip: [0, 0, 90]", "from the mesh"),
    ],
)
def test_an_invalid_rig_file_is_rejected(read_rig_text, old, new, message):
    with pytest.raises(InputError, match=message):
        read_rig_text(RIG_TEXT.replace(old, new))


@pytest.mark.parametrize("key", ["cam0", "probe"])
@pytest.mark.parametrize("name", ["ct", "rig", "map", "map_2", "endoscope_optical"])
def test_the_name_of_another_tf_frame_is_rejected(read_rig_text, key, name):
    with pytest.raises(InputError, match=f"'{name}' is reserved"):
        read_rig_text(RIG_TEXT.replace(f"{key}:", f"{name}:"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cam0:", "probe:", "a camera and a tool"),
        ("cam0:", "probe_tip:", "reserved"),
        ("probe:", "Endoscope:", "reserved"),
        ("units: mm", "units: mm, Units: cm", "twice"),
    ],
)
def test_a_name_with_two_meanings_is_rejected(read_rig_text, old, new, message):
    with pytest.raises(InputError, match=message):
        read_rig_text(RIG_TEXT.replace(old, new))


def test_keys_and_units_may_have_any_case_and_names_keep_theirs(read_rig_text):
    text = RIG_TEXT.replace("cameras", "Cameras").replace("position", "POSITION")
    rig = read_rig_text(
        text.replace("pointer, units: mm", "Pointer, Units: MM").replace("probe", "Probe")
    )
    assert rig.cameras["cam0"].pose[0, 3] == 0.1
    assert rig.tools["Probe"].T_tip_mesh[0, 0] == 0.001


def test_an_instrument_is_described_by_three_numbers(read_rig_text):
    entry = "  suction: {shape: curved_suction, radius_mm: 1, length_mm: 100, bend_deg: 90}\n"
    vertices_mm = 1000 * read_rig_text(RIG_TEXT + entry).tools["suction"].mesh.vertices
    assert vertices_mm[np.isclose(vertices_mm[:, 2], -1), 1].max() == pytest.approx(1)
    # The bend has a radius of 15 mm and starts 8 mm from the tip, and the handle is 70 mm long.
    assert vertices_mm[-1] == pytest.approx([15 + 100 - 8 - 7.5 * np.pi + 70, 0, -23])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{shape: forceps}", "tool suction: shape is 'forceps': choose from"),
        ("{shape: curved_suction, radius_mm: 0.001}", "suction.radius_mm"),
        ("{shape: curved_suction, length_mm: 20, bend_deg: 90}", "length_mm is 20"),
        ("{shape: curved_suction, radius_mm: 6}", "handle_radius_mm=5"),
        ("{shape: curved_suction, mesh: pointer}", "suction.mesh"),
    ],
)
def test_an_impossible_instrument_is_rejected(read_rig_text, entry, message):
    with pytest.raises(InputError, match=message):
        read_rig_text(f"{RIG_TEXT}  suction: {entry}\n")
