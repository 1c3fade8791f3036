import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from endo_nav.io.trajectory import (
    MAX_TRAJECTORY_SIZE_MB,
    format_trajectory,
    read_trajectory_file,
    write_trajectory,
)
from endo_nav.runtime.errors import InputError

EUROC_HEADER = (
    "#timestamp [ns], p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], "
    "q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z []\n"
)
STAMPS_NS = np.rint(np.arange(5) * 1e9 / 30).astype(int)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("trajectories") / "poses.txt"


def make_poses(seed):
    rng = np.random.default_rng(seed)
    poses = np.tile(np.eye(4), (len(STAMPS_NS), 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(rng.normal(size=(len(poses), 3))).as_matrix()
    poses[:, :3, 3] = rng.normal(0, 0.1, (len(poses), 3))
    return poses


def join_rows(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def format_poses(poses, variant):
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat(scalar_first=True)
    euroc_rows = [
        [stamp_ns, *pose[:3, 3], *quaternion]
        for stamp_ns, pose, quaternion in zip(STAMPS_NS, poses, quaternions, strict=True)
    ]
    poses_mm = poses.copy()
    poses_mm[:, :3, 3] *= 1000
    return {
        "KITTI": join_rows(poses[:, :3].reshape(-1, 12), " "),
        "C3VD": join_rows(poses_mm.transpose(0, 2, 1).reshape(-1, 16), ","),
        "C3VD by rows": join_rows(poses_mm.reshape(-1, 16), ","),
        "EuRoC": join_rows([[*row, *np.zeros(9)] for row in euroc_rows], ","),
        "EuRoC with header": EUROC_HEADER + join_rows(euroc_rows, ","),
        "TUM in nanoseconds": join_rows([[*row[:4], *row[5:], row[4]] for row in euroc_rows], " "),
    }[variant]


@pytest.mark.parametrize(
    "variant", ["KITTI", "C3VD", "C3VD by rows", "EuRoC", "EuRoC with header", "TUM in nanoseconds"]
)
@given(seed=st.integers(0, 1000))
def test_each_format_gives_the_same_poses(path, variant, seed):
    poses = make_poses(seed)
    path.write_text(format_poses(poses, variant))
    trajectory = read_trajectory_file(path)
    assert trajectory.format_name == variant.split()[0]
    assert np.allclose(trajectory.poses, poses)
    assert np.allclose(trajectory.times_s, STAMPS_NS / 1e9)


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    marks=st.sampled_from(
        [(" ", "."), ("  ", "."), (",", "."), (";", ","), ("\t", ","), (" ", ",")]
    ),
    header=st.sampled_from(["", "# t x y z qx qy qz qw\n", "Run 2\n\nT X Y Z QX QY QZ QW\n"]),
)
def test_resaved_tum_file_gives_the_same_poses(path, encoding, marks, header):
    poses = make_poses(0)
    write_trajectory(path, STAMPS_NS, poses)
    text = (header + path.read_text()).replace(" ", marks[0]).replace(".", marks[1])
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert np.allclose(read_trajectory_file(path).poses, poses, atol=1e-6)


@pytest.mark.parametrize(
    "line",
    [
        "1 nan 0 0 0 0 0 1",
        "1 0 0 0 0 0 0 0",
        "1 0 0 0 0 0 1",
        "1 1e300 0 0 0 0 0 1",
        "#DIV/0! 0 0 0 0 0 0 1",
        "text",
    ],
)
def test_invalid_row_is_named(path, line):
    path.write_text(f"0 0 0 0 0 0 0 1\n\n{line}\n")
    with pytest.raises(InputError, match=r"poses\.txt: line 3"):
        read_trajectory_file(path)


def test_three_hours_at_60_fps_are_within_the_size_limit():
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec([-1, -1, -1]).as_matrix()
    pose[:3, 3] = -0.1
    line = format_trajectory([1_800_000_000 * 10**9], pose[None])
    assert 3 * 3600 * 60 * len(line) < MAX_TRAJECTORY_SIZE_MB * 2**20
