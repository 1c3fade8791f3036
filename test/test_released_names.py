"""Every name that the first release documented. None of them may be removed."""

import inspect
import json

import pytest

from endo_nav import api
from endo_nav.cli.main import create_program

SETTING_OPTIONS = "--config --params-file --set"
RUN_OPTIONS = f"--out --camera --ct --weights --resume {SETTING_OPTIONS}"
COMMAND_OPTIONS = {
    "demo": "--out --seed --view --cameras",
    "run": f"{RUN_OPTIONS} --save-depth",
    "launch": f"{RUN_OPTIONS} --rig --record --namespace --use-sim-time --view --network",
    "node": "--network",
    "env": "",
    "track-tools": f"--out --views --first-pose {SETTING_OPTIONS}",
    "register": f"--ct --landmarks --aimed-at --region {SETTING_OPTIONS}",
    "compare": "",
    "evaluate": "",
    "simulate": "--out --seed --seconds --side --viewing-angle --height --cameras --save-depth",
    "train": f"--out --steps --seed {SETTING_OPTIONS}",
    "adapt": f"--out --camera --steps {SETTING_OPTIONS}",
    "settings": "",
    "calibrate camera": "--board --out",
    "calibrate rig": "--board --spacing-mm --out",
    "calibrate pivot": "--tool --out",
    "calibrate hand-eye": "--camera --board --spacing-mm --out --tool",
    "calibrate board": "--out --board",
}
DEFAULT_SETTINGS = {
    "device": "auto",
    "folder_fps": 30.0,
    "image_topic": "",
    "depth_topic": "",
    "image_size": 384,
    "weights": "",
    "depth_model": "",
    "trimming": True,
    "augmentation": False,
    "descriptors": True,
    "voxel_share": 0.04,
    "resume": "",
    "viewing_angle": 0.0,
    "side": "unknown",
    "landmarks": "",
    "targets": "",
    "structures": "",
    "warn_within_mm": 3.0,
    "compressed": False,
    "igtl_port": 0,
    "igtl_address": "127.0.0.1",
}
API_PARAMETERS = {
    "run": "source camera out settings ct save_depth on_frame stop",
    "register_run": "run_dir ct settings aimed_at region",
    "compare_run": "run_dir other",
    "read_settings": "path",
    "Estimate": "stamp_ns state reason map_id pose covariance landmarks reach metric",
    "Registration": "state reason map_id revision similarity centre_mm covariance floor_mm target "
    "details bends growth",
}
API_ATTRIBUTES = {
    "EndoNavError": "exit_status",
    "InputError": "exit_status",
    "NoResultError": "exit_status",
    "Estimate": "target",
    "Registration": "in_ct error_mm fields",
    "Settings": "files",
    "State": "INITIALISING TRACKING LOST",
    "Verdict": "REGISTERED AMBIGUOUS FAILED",
}
SUMMARY_KEYS = (
    "frames frames_tracked frames_dropped fps latency_ms peak_memory_mb warnings metric maps "
    "keyframes loops_closed last_fault registration"
)
OUTPUT_FILES = (
    "trajectory_live.tum trajectory.tum mesh.ply mesh_watertight.ply map.sqlite depth/000000.npz "
    "registration.json trajectory_ct_live.tum predicted_tre_live.txt trajectory_ct.tum mesh_ct.ply "
    "slicer summary.json report.html"
)


@pytest.mark.parametrize(("name", "options"), COMMAND_OPTIONS.items())
def test_command_has_its_options(name, options):
    command = create_program()
    for part in name.split():
        command = command.commands[part]
    assert set(options.split()) <= {flag for param in command.params for flag in param.opts}


def test_settings_keep_their_names_and_defaults():
    assert api.Settings(**DEFAULT_SETTINGS) == api.Settings()


@pytest.mark.parametrize(("name", "parameters"), API_PARAMETERS.items())
def test_api_keeps_its_parameters_in_order(name, parameters):
    expected = parameters.split()
    assert name in api.__all__
    assert list(inspect.signature(getattr(api, name)).parameters)[: len(expected)] == expected


@pytest.mark.parametrize(("name", "attributes"), API_ATTRIBUTES.items())
def test_api_keeps_its_attributes(name, attributes):
    assert name in api.__all__
    assert set(attributes.split()) <= set(dir(getattr(api, name)))


def test_states_keep_their_values():
    assert {"initialising", "tracking", "lost"} <= set(api.State)
    assert {"registered", "ambiguous", "failed"} <= set(api.Verdict)


def test_run_keeps_its_files_and_keys(registered_run_directory):
    directory = registered_run_directory
    assert [name for name in OUTPUT_FILES.split() if not (directory / name).exists()] == []
    assert set(SUMMARY_KEYS.split()) <= json.loads((directory / "summary.json").read_text()).keys()
    registration = json.loads((directory / "registration.json").read_text())
    assert {"state", "reason", "T_ct_map", "scale", "predicted_tre_mm"} <= registration.keys()
    assert {"swelling_mm", "rival_ratio"} <= registration["details"].keys()
