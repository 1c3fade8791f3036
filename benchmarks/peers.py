"""Speed compared with COLMAP and Open3D. The colmap part needs ffmpeg and the [bench] extra."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

from common import (  # isort: skip
    DATA_DIRECTORY,
    IS_QUICK,
    WORK_DIRECTORY,
    get_input_arguments,
    limit_cases,
    measure_seconds,
    print_metrics,
    run_cli,
    run_ffmpeg,
    run_parts,
    simulate_recording,
)

import numpy as np
import open3d as o3d

from endo_nav.config.settings import Settings
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.transforms import (
    get_scale,
    invert_transform,
    make_transform,
    transform_points,
)
from endo_nav.io.calibration import read_calibration
from endo_nav.io.meshes import read_mesh
from endo_nav.mapping.meshing import extract_chunk_mesh, find_affected_chunks
from endo_nav.mapping.snapshot import take_snapshot
from endo_nav.mapping.store import load_map
from endo_nav.mapping.surface_mapper import SurfaceMapper
from endo_nav.mapping.tsdf_volume import DepthFrame, TsdfVolume
from endo_nav.registration.airway import load_airway
from endo_nav.registration.registrar import Registrar
from endo_nav.runtime.arrays import Array

SINUS_DIRECTORY = DATA_DIRECTORY / "sinus"
PHANTOM_DIRECTORY = DATA_DIRECTORY / "phantom"
BLOCK_SIZE_VOX = 8
MAX_ERROR_MM = 2.0  # The mean distance of a correct registration from the whole map's.

type FeatureCloud = tuple[o3d.geometry.PointCloud, o3d.pipelines.registration.Feature]


def run_recording(directory: Path) -> Path:
    output_directory = WORK_DIRECTORY / f"run_{directory.name}"
    run_cli("run", *get_input_arguments(directory), "--out", output_directory)
    return output_directory


@cache
def run_demo_recording() -> Path:
    return run_recording(simulate_recording("--seed", 4, "--seconds", 1 if IS_QUICK else 12))


def measure_wall_and_cpu_seconds(function: Callable[[], object]) -> Array:
    """The CPU time includes that of child processes."""
    start_cpu_s = sum(os.times()[:4])
    return np.array([measure_seconds(function), sum(os.times()[:4]) - start_cpu_s])


def compare_with_colmap() -> None:
    """Time COLMAP's features, matching and global mapper on sinus, between two runs of endo-nav."""
    import pycolmap

    image_directory = WORK_DIRECTORY / "images"
    image_directory.mkdir()
    frame_limit = ("-frames:v", 4) if IS_QUICK else ()
    video = SINUS_DIRECTORY / "video.mp4"
    run_ffmpeg("-i", video, *frame_limit, "-q:v", 2, image_directory / "%04d.jpg")
    K = read_calibration(SINUS_DIRECTORY / "camera.yaml").K
    reader_options = pycolmap.ImageReaderOptions(
        camera_model="PINHOLE", camera_params=f"{K[0, 0]},{K[1, 1]},{K[0, 2]},{K[1, 2]}"
    )
    database = WORK_DIRECTORY / "colmap.db"

    def run_colmap() -> None:
        pycolmap.extract_features(
            database,
            image_directory,
            camera_mode=pycolmap.CameraMode.SINGLE,
            reader_options=reader_options,
        )
        pycolmap.match_sequential(database)
        models = pycolmap.global_mapping(database, image_directory, WORK_DIRECTORY).values()
        frame_count = max((model.num_reg_images() for model in models), default=0)
        print_metrics("colmap", registered_frame_count=frame_count)

    run_ours = partial(run_recording, SINUS_DIRECTORY)
    before, colmap, after = map(measure_wall_and_cpu_seconds, (run_ours, run_colmap, run_ours))
    for label, colmap_s, ours_s in zip(("wall", "cpu"), colmap, (before + after) / 2, strict=True):
        print_metrics(f"  {label}", colmap_s=colmap_s, ours_s=ours_s, ratio=colmap_s / ours_s)


def update_our_volume(volume: TsdfVolume, frame: DepthFrame, extract_mesh: bool) -> None:
    volume.allocate_blocks(frame)
    chunk_keys = find_affected_chunks(volume, volume.integrate_depth(frame))
    if extract_mesh:
        for key in chunk_keys:
            extract_chunk_mesh(volume, key)


def update_open3d_volume(
    volume: o3d.t.geometry.VoxelBlockGrid, frame: DepthFrame, extract_mesh: bool
) -> None:
    depth = o3d.t.geometry.Image(frame.depth.astype(np.float32))
    color = o3d.t.geometry.Image((frame.color / 255).astype(np.float32))
    arguments = {
        "intrinsic": o3d.core.Tensor(frame.camera.K),
        "extrinsic": o3d.core.Tensor(invert_transform(frame.pose)),
        "depth_scale": 1.0,
        "depth_max": 1.0,
        "trunc_voxel_multiplier": 3.0,
    }
    block_coordinates = volume.compute_unique_block_coordinates(depth, **arguments)
    volume.integrate(block_coordinates, depth, color, **arguments)
    if extract_mesh:
        volume.extract_triangle_mesh(1.0)


def compare_fusion() -> None:
    """Time the integration and meshing of one keyframe, in ten copies of the demo's map."""
    mapper = SurfaceMapper(0, Settings().voxel_share)
    mapper.rebuild_surface(load_map(run_demo_recording() / "map.sqlite")[0])
    voxel_size = mapper.volume.voxel_size
    spacing = BLOCK_SIZE_VOX * voxel_size * (np.ptp(mapper.volume.block_coordinates[:, 0]) + 20)
    frames = [
        replace(frame, pose=make_transform(np.eye(3), np.array([x, 0, 0])) @ frame.pose)
        for x in limit_cases(spacing * np.arange(10))
        for frame in mapper.depth_frames
    ]
    our_volume = TsdfVolume(voxel_size)
    open3d_volume = o3d.t.geometry.VoxelBlockGrid(
        attr_names=("tsdf", "weight", "color"),
        attr_dtypes=(o3d.core.float32, o3d.core.float32, o3d.core.float32),
        attr_channels=(1, 1, 3),
        voxel_size=voxel_size,
        block_resolution=BLOCK_SIZE_VOX,
        block_count=60_000,
    )
    durations_s = []
    for index, frame in enumerate(frames):
        is_timed = index >= len(frames) - 15
        ours_s = measure_seconds(update_our_volume, our_volume, frame, is_timed)
        open3d_s = measure_seconds(update_open3d_volume, open3d_volume, frame, is_timed)
        if is_timed:
            durations_s.append((ours_s, open3d_s))
    ours_ms, open3d_ms = 1000 * np.mean(durations_s, axis=0)
    print_metrics(
        "fusion",
        keyframe_count=len(frames),
        block_count=len(our_volume.block_coordinates),
        ours_ms=ours_ms,
        open3d_ms=open3d_ms,
    )


def normalize_vectors(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)


def compute_fpfh_features(points_mm: Array, normals: Array) -> FeatureCloud:
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points_mm))
    cloud.normals = o3d.utility.Vector3dVector(normalize_vectors(normals))
    cloud = cloud.voxel_down_sample(1.0).normalize_normals()
    search = o3d.geometry.KDTreeSearchParamHybrid(5.0, 100)
    return cloud, o3d.pipelines.registration.compute_fpfh_feature(cloud, search)


def register_with_open3d(points_mm: Array, normals: Array, target: FeatureCloud) -> Array:
    """Return the rigid T_ct_points in mm, by FPFH matching, RANSAC and point-to-plane ICP."""
    registration = o3d.pipelines.registration
    cloud, features = compute_fpfh_features(points_mm, normals)
    target_cloud, target_features = target
    checkers = [
        registration.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        registration.CorrespondenceCheckerBasedOnDistance(1.5),
    ]
    initial_guess = registration.registration_ransac_based_on_feature_matching(
        cloud, target_cloud, features, target_features, True, 1.5, checkers=checkers
    ).transformation
    estimation = registration.TransformationEstimationPointToPlane()
    result = registration.registration_icp(cloud, target_cloud, 1.0, initial_guess, estimation)
    return result.transformation


def compare_registration() -> None:
    """Register 25 keyframe ranges of the phantom's map. Open3D is given the true scale."""
    snapshot = take_snapshot(load_map(run_recording(PHANTOM_DIRECTORY) / "map.sqlite")[0], 0)
    airway = load_airway(PHANTOM_DIRECTORY / "ct.nrrd")
    registrar = Registrar(airway)
    registrar.warm_up_kernels()
    S_reference_mm = 1000 * registrar.register_final_map(snapshot).similarity
    surface = read_mesh(PHANTOM_DIRECTORY / "wall.ply")
    centers_mm = 1000 * surface.vertices[surface.faces].mean(1)
    normals = normalize_vectors(surface.compute_face_normals())
    # The map's normals point into the air.
    normals *= np.sign(np.median(airway.sdf_mm.interpolate_values(centers_mm + 0.5 * normals)))
    target = compute_fpfh_features(centers_mm, normals)
    o3d.utility.random.seed(0)

    cases = []
    for start, count in limit_cases(list(product((0, 15, 30, 45, 60), (30, 45, 60, 90, 130)))):
        part = snapshot.select_keyframe_range(start, start + count)
        expected_mm = transform_points(S_reference_mm, part.points)
        points_mm = get_scale(S_reference_mm) * part.points
        start_s = time.perf_counter()
        similarity = Registrar(airway).register_final_map(part).similarity
        ours_s = time.perf_counter() - start_s
        T_open3d = register_with_open3d(points_mm, part.normals, target)
        open3d_s = time.perf_counter() - start_s - ours_s
        ours_mm = np.nan if similarity is None else 1000 * transform_points(similarity, part.points)
        our_error_mm, open3d_error_mm = (
            np.linalg.norm(points - expected_mm, axis=1).mean()
            for points in (ours_mm, transform_points(T_open3d, points_mm))
        )
        cases.append(
            {
                "ours_s": ours_s,
                "open3d_s": open3d_s,
                "ours_correct_ratio": our_error_mm < MAX_ERROR_MM,
                "ours_wrong_ratio": our_error_mm >= MAX_ERROR_MM,
                "open3d_correct_ratio": open3d_error_mm < MAX_ERROR_MM,
            }
        )
    print_metrics("registration", **{key: np.mean([c[key] for c in cases]) for key in cases[0]})


def measure_call_ms(function: Callable[[], object]) -> tuple[float, float]:
    """Return the duration of a warm call, and the longest that it blocks another Python thread."""
    function()
    wake_times_s = [time.perf_counter()]
    stop_event = threading.Event()

    def record_wake_times() -> None:
        while not stop_event.wait(0.001):
            wake_times_s.append(time.perf_counter())
        wake_times_s.append(time.perf_counter())

    thread = threading.Thread(target=record_wake_times)
    thread.start()
    duration_s = measure_seconds(function)
    stop_event.set()
    thread.join()
    return 1000 * duration_s, 1000 * np.diff(wake_times_s).max()


def convert_mesh_to_open3d(mesh: Mesh) -> o3d.geometry.TriangleMesh:
    result = o3d.geometry.TriangleMesh(
        o3d.utility.Vector3dVector(mesh.vertices), o3d.utility.Vector3iVector(mesh.faces)
    )
    result.vertex_colors = o3d.utility.Vector3dVector(mesh.colors / 255)
    return result


def compare_mesh_operations() -> None:
    """Time the mesh operations that run beside tracking, where blocking delays a pose."""
    mesh = read_mesh(run_demo_recording() / "mesh.ply")
    open3d_mesh = convert_mesh_to_open3d(mesh)
    edges = mesh.vertices[mesh.faces[:, 0]] - mesh.vertices[mesh.faces[:, 1]]
    weld_size = np.median(np.linalg.norm(edges, axis=1)) / 64
    operations = {
        "components": (
            partial(mesh.remove_small_components, 100),
            open3d_mesh.cluster_connected_triangles,
        ),
        "welding": (
            partial(mesh.cluster_vertices, weld_size),
            partial(open3d_mesh.simplify_vertex_clustering, weld_size),
        ),
        "sampling": (
            partial(mesh.sample_points, 60_000),
            partial(open3d_mesh.sample_points_uniformly, 60_000),
        ),
    }
    for name, (our_operation, open3d_operation) in operations.items():
        ours_ms, ours_blocked_ms = measure_call_ms(our_operation)
        open3d_ms, open3d_blocked_ms = measure_call_ms(open3d_operation)
        print_metrics(
            name,
            face_count=len(mesh.faces),
            ours_ms=ours_ms,
            ours_blocked_ms=ours_blocked_ms,
            open3d_ms=open3d_ms,
            open3d_blocked_ms=open3d_blocked_ms,
        )


if __name__ == "__main__":
    run_parts(
        {
            "fusion": compare_fusion,
            "meshes": compare_mesh_operations,
            "registration": compare_registration,
            "colmap": compare_with_colmap,
        }
    )
