"""Files of a simulated nose in format 1. They are never regenerated, and must always open."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.mapping.store import load_map
from endo_nav.registration.result import read_registration

STORED_DIRECTORY = Path(__file__).with_name("stored") / "1"


def test_frames_are_tracked_in_a_stored_map(tmp_path, harness, networks, anatomy, poses):
    path = shutil.copy(STORED_DIRECTORY / "map.sqlite", tmp_path)
    atlas, frame_records = load_map(Path(path))
    resumed = SimulationHarness(harness.scope, networks, Settings(resume=path, image_size=192))
    with resumed.navigator:
        estimate = resumed.process_trajectory(anatomy, poses[1:6])[-1]
    assert (len(atlas.keyframes), len(frame_records), estimate.map_id) == (1, 7, 0)
    assert np.abs(estimate.pose - frame_records["live"][4])[:3, 3].max() < 0.02 * estimate.reach


def test_stored_registration_keeps_its_scale_and_predicted_error():
    registration = read_registration(STORED_DIRECTORY)
    assert registration.fields()["scale"] == pytest.approx(1.1306635)
    assert registration.error_mm(registration.target) == pytest.approx(0.389, abs=0.001)
