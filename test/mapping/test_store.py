import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from endo_nav.config.settings import Settings
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.mapping.store import MapStore, load_map
from endo_nav.runtime.errors import EndoNavError, InputError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
INTERRUPTED_SAVE_SCRIPT = """
import os, resource, signal, sys
from dataclasses import replace
from pathlib import Path
from endo_nav.mapping.store import MapStore, load_map

atlas, frame_records = load_map(Path(sys.argv[1]))
store = MapStore(Path(sys.argv[2]))
prefix = replace(atlas, keyframes=atlas.keyframes[:3], keyframe_states=atlas.keyframe_states[:3])
store.save_map(prefix, frame_records[:5])
serialize_keyframes = store._serialize_keyframes

def serialize_and_kill(*arguments):
    yield from serialize_keyframes(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[3] == "kill":
    store._serialize_keyframes = serialize_and_kill
else:
    size_limit = store.path.stat().st_size + 100_000
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
store.save_map(atlas, frame_records)
"""


def test_saved_map_is_restored_and_resumed(tmp_path, harness, networks, anatomy, poses):
    store = MapStore(tmp_path / "map.sqlite")
    for segment in (poses[:20], poses[20:45]):
        harness.process_trajectory(anatomy, segment)
        atlas = harness.navigator.atlas
        frame_records = harness.navigator.tracker.trajectory_store.records
        store.save_map(atlas, frame_records)
    loaded, loaded_records = load_map(store.path)
    assert np.array_equal(loaded.landmarks, atlas.landmarks)
    assert np.array_equal(loaded.keyframe_states, atlas.keyframe_states)
    assert np.array_equal(loaded_records, frame_records)
    for keyframe, expected in zip(loaded.keyframes, atlas.keyframes, strict=True):
        assert np.array_equal(keyframe.observations, expected.observations)
    resumed = SimulationHarness(harness.scope, networks, Settings(resume=str(store.path)))
    with resumed.navigator:
        resumed.process_trajectory(anatomy, poses[25:30])
    assert resumed.compute_position_errors_mm(0, harness.fit_map_to_ground_truth()).max() < 0.2


@pytest.mark.parametrize("failure", ["full_disk", "kill"])
def test_interrupted_save_keeps_the_previous_one(tmp_path, registered_run_directory, failure):
    path = tmp_path / "map.sqlite"
    source_path = registered_run_directory / "map.sqlite"
    command = [sys.executable, "-c", INTERRUPTED_SAVE_SCRIPT, source_path, path, failure]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == -signal.SIGKILL or EndoNavError.__name__ in process.stderr
    atlas, frame_records = load_map(path)
    assert (len(atlas.keyframes), len(atlas.keyframe_states), len(frame_records)) == (3, 3, 5)


def test_later_format_and_other_file_are_refused(tmp_path, registered_run_directory):
    path = tmp_path / "map.sqlite"
    shutil.copy(registered_run_directory / "map.sqlite", path)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="format 99"):
        load_map(path)
    with pytest.raises(InputError, match="not a saved map"):
        load_map(registered_run_directory / "summary.json")


def test_stored_format_2_keeps_masks_recordings_and_loop_closures(tmp_path):
    atlas, frame_records = load_map(Path(shutil.copy(STORED_DIRECTORY / "2/map.sqlite", tmp_path)))
    assert (len(atlas.keyframes), len(frame_records), atlas.loop_closure_count) == (1, 7, 3)
    assert atlas.revision == 5
    assert (atlas.keyframes[0].recording_index, atlas.recording_index) == (1, 2)
    assert np.array_equal(
        np.argwhere(atlas.carved_masks[0]), np.argwhere(np.ones((5, 9))) + (20, 30)
    )


def test_format_1_is_migrated_without_loss(tmp_path):
    path = Path(shutil.copy(STORED_DIRECTORY / "1/map.sqlite", tmp_path))
    atlas, frame_records = load_map(path)
    assert (atlas.carved_masks, atlas.loop_closure_count, atlas.recording_index) == ({}, 0, 1)
    MapStore(path).save_map(atlas, frame_records)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    migrated, migrated_records = load_map(path)
    assert np.array_equal(migrated_records, frame_records)
    assert np.array_equal(migrated.landmarks, atlas.landmarks)
    assert np.array_equal(migrated.keyframe_states, atlas.keyframe_states)
    assert np.array_equal(migrated.band_pass_images[0], atlas.band_pass_images[0])
    assert np.array_equal(migrated.keyframes[0].depth_map.depth, atlas.keyframes[0].depth_map.depth)
