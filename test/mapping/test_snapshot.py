from endo_nav.mapping.snapshot import take_snapshot
from endo_nav.mapping.store import load_map


def test_subsampled_snapshot_keeps_the_keyframe_count_and_the_newest_stamp(
    registered_run_directory,
):
    atlas = load_map(registered_run_directory / "map.sqlite")[0]
    snapshot = take_snapshot(atlas, 0, max_pose_count=5)
    assert len(snapshot.poses) == 5
    assert snapshot.host_indices.max() < 5
    assert snapshot.keyframe_count == len(atlas.keyframes) > 5
    assert snapshot.stamps_ns[-1] == atlas.keyframes[-1].stamp_ns
