from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from endo_nav.config.options.fusion import FusionOptions
from endo_nav.evaluation.harness import SimulationHarness
from endo_nav.evaluation.scenarios import compute_surface_error_mm, select_frontal_surface_point
from endo_nav.geometry.transforms import convert_transform_to_mm
from endo_nav.mapping.store import MapStore, load_map
from endo_nav.mapping.surface_mapper import SurfaceMapper
from endo_nav.simulation.scope import SimulatedScope


@pytest.fixture(scope="module")
def resection(networks, anatomy, poses):
    """A ball of tissue is removed while the view is black, and is then observed for 2 s."""
    harness = SimulationHarness(SimulatedScope(np.random.default_rng(2), 324), networks)
    with harness.navigator as navigator:
        harness.process_trajectory(anatomy, poses[:60])
        S_ct_map = convert_transform_to_mm(harness.fit_map_to_ground_truth())
        depth = harness.scope.render_frame(anatomy, poses[59])[1].depth
        center_mm = select_frontal_surface_point(anatomy, poses[59], harness.scope.rays, depth)
        resected = anatomy.resect_tissue(center_mm[None], 3.0)
        harness.process_black_frames(95)
        mesh_before = navigator.get_mesh()
        keyframe_count_before = len(navigator.atlas.keyframes)
        harness.process_trajectory(resected, np.r_[poses[59:29:-1], poses[30:60]])

    def compute_error_mm(mesh):
        mesh_mm = mesh.transform_vertices(S_ct_map)
        return compute_surface_error_mm(mesh_mm, resected, poses[59], center_mm, 3.5)

    return SimpleNamespace(
        navigator=navigator,
        mesh_before=mesh_before,
        keyframe_count_before=keyframe_count_before,
        compute_error_mm=compute_error_mm,
    )


def rebuild_mesh(atlas):
    return SurfaceMapper(0, 0.04).rebuild_surface(atlas).merge_blocks()


def test_resected_tissue_is_removed_from_the_live_surface(resection):
    assert resection.compute_error_mm(resection.mesh_before) > 1.3
    assert resection.compute_error_mm(resection.navigator.get_mesh()) < 1


def test_resected_tissue_stays_removed_in_a_saved_map(tmp_path, resection):
    store = MapStore(tmp_path / "map.sqlite")
    store.save_map(resection.navigator.atlas, resection.navigator.tracker.trajectory_store.records)
    atlas = load_map(store.path)[0]
    assert resection.compute_error_mm(rebuild_mesh(atlas)) < 1
    assert resection.compute_error_mm(rebuild_mesh(replace(atlas, carved_masks={}))) > 1.2


def test_resection_is_detected_in_a_second_recording_with_overlapping_stamps(resection):
    atlas = resection.navigator.atlas
    earlier = atlas.keyframes[: resection.keyframe_count_before]
    later = atlas.keyframes[resection.keyframe_count_before :]
    later = [
        replace(keyframe, stamp_ns=keyframe.stamp_ns - later[0].stamp_ns, recording_index=1)
        for keyframe in later
    ]
    atlas = replace(atlas, keyframes=earlier + later, recording_index=1, carved_masks={})
    assert resection.compute_error_mm(rebuild_mesh(atlas)) < 1


def test_depth_is_fused_along_the_rays_of_the_estimated_lens(resection):
    atlas = resection.navigator.atlas.copy()
    atlas.keyframe_states["map"][1:] = 1
    valid_counts = []
    for focal_ratio in (1.0, 1.25):
        atlas.keyframe_states["lens"][0] = 0, np.log(focal_ratio), 0, 0, 0
        mapper = SurfaceMapper(0, 0.04, options=FusionOptions(max_relative_sigma=1))
        mapper.rebuild_surface(replace(atlas, carved_masks={}))
        valid_counts.append(np.count_nonzero(mapper.depth_frames[0].depth))
    assert valid_counts[1] / valid_counts[0] == pytest.approx(1.25**-2, rel=0.1)
