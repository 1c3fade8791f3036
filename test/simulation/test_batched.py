import pytest
import torch

from endo_nav.simulation.batched import camera
from endo_nav.simulation.batched.geometry import AnatomyVolume, CameraBatch, deform_anatomy
from endo_nav.simulation.batched.sampling import ParameterSampler, normalize_vectors
from endo_nav.simulation.batched.views import render_views

RADIUS_MM = 10.0
CENTER_MM = torch.tensor([12.0, 13.0, 14.0])


@pytest.fixture
def sphere():
    """A spherical cavity in a grid whose sides differ, with cameras near its center."""
    torch.manual_seed(0)
    axes = [torch.arange(0, 2 * half_side + 0.1, 0.5) for half_side in CENTER_MM.flip(0)]
    points_mm = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flip(-1)
    sdf_mm = RADIUS_MM - (points_mm - CENTER_MM).norm(dim=-1)
    return AnatomyVolume(sdf_mm[None], 2 * CENTER_MM, CENTER_MM[None], torch.eye(3)[1:2])


def test_rays_and_normals_match_the_analytic_sphere(sphere):
    offset_mm = torch.tensor([3.0, -4.0, 2.0])
    rotation = torch.linalg.matrix_exp(torch.tensor([[0, 0.3, -1], [-0.3, 0, 0.5], [1, -0.5, 0]]))
    cameras = CameraBatch(sphere, (CENTER_MM + offset_mm)[None], rotation[None])
    directions = normalize_vectors(torch.randn(1, 3, 8, 8))
    points_mm = directions * cameras.trace_rays(directions)
    radial_mm = points_mm + (rotation.T @ offset_mm).view(1, 3, 1, 1)
    assert torch.allclose(radial_mm.norm(dim=1), torch.tensor(RADIUS_MM), atol=0.02)
    assert torch.allclose(cameras.compute_normals(points_mm), -radial_mm / RADIUS_MM, atol=0.01)


def test_depth_labels_are_along_the_optical_axis(sphere):
    views = render_views(sphere, 12, 32)
    is_tissue = views.mask & ~views.instrument_mask
    range_mm = (views.depth_mm * views.log_ray_length.exp())[is_tissue]
    assert len(views.image) >= 10
    assert abs(range_mm.median() - RADIUS_MM) < 1
    assert views.instrument_mask.any()
    assert not (views.image * ~views.mask).any()
    assert not (views.depth_mm * ~views.mask).any()
    assert views.image.flatten(1).amax(1).min() > 20


def test_a_deformed_anatomy_is_closed_and_keeps_its_cameras_in_air(sphere):
    deformed = deform_anatomy(sphere, max_decongestion_mm=5)
    assert deformed.compute_distances(deformed.camera_positions_mm).min() > 5
    assert deformed.sdf_mm[0, [0, -1]].max() < 0
    assert not torch.equal(deformed.extent_mm, sphere.extent_mm)


def test_compression_changes_images_only_slightly():
    torch.manual_seed(0)
    images = torch.rand(16, 3, 16, 16)
    errors = camera._compress_blocks(images, ParameterSampler(16, images.device)) - images
    assert 0 < errors.abs().mean() < 0.02
