"""A recurrent multi-view pose network after SpyroPose.

A tool's shape is an input, as keypoints, so one network serves every tool.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from endo_nav.networks.constants import (
    BANK_CHANNELS,
    BANK_COUNT,
    PYRAMID_LEVELS,
    RECURRENT_STATES,
    SCORE_GAIN,
    STRIDE,
    PyramidLevel,
)
from endo_nav.networks.layers import Conv, UNet

_AUXILIARY_CHANNELS = 4
_QUERY_LENGTH = 7


class CameraFeatures(NamedTuple):
    """One camera's features for a batch of n frames."""

    feature_maps: Sequence[Tensor]  # (n, channel, row, column) for each bank
    projection: Tensor  # (n, 3, 4), from the rig to pixels
    focal: Tensor  # (n,), in pixels


class ConvGru(nn.Module):
    """A convolutional GRU in a residual branch."""

    def __init__(self, channels: int, state_channels: int) -> None:
        super().__init__()
        self.inlet = Conv(channels, state_channels, 1)
        self.outlet = nn.Conv2d(state_channels, channels, 1)
        self.gates = nn.Conv2d(2 * state_channels, 2 * state_channels, 3, padding=1)
        self.candidate = nn.Conv2d(2 * state_channels, state_channels, 3, padding=1)

    def forward(
        self, features: Tensor, state: Tensor | None, frame_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the updated features and the last state. features is frame-major."""
        states = []
        for inputs in self.inlet(features).chunk(frame_count):
            if state is None:
                state = torch.zeros_like(inputs)
            update, reset = self.gates(torch.cat([inputs, state], 1)).sigmoid().chunk(2, 1)
            candidate = self.candidate(torch.cat([inputs, reset * state], 1)).tanh()
            state = torch.lerp(state, candidate, update)
            states.append(state)
        return features + self.outlet(torch.cat(states)), states[-1]


class PoseScorer(nn.Module):
    """Scores the poses of one pyramid level from the features at the projected keypoints.

    Each feature is weighted by the keypoint's projected direction and width, averaged over the
    cameras, and passed to an MLP.
    """

    def __init__(self, level: PyramidLevel) -> None:
        super().__init__()
        self.level = level
        self.query = nn.Parameter(0.3 * torch.randn(BANK_CHANNELS, _QUERY_LENGTH))
        self.slots = nn.Parameter(0.5 * torch.randn(BANK_CHANNELS, level.keypoint_count, 1) + 0.5)
        self.mlp = nn.Sequential(
            nn.Linear(BANK_CHANNELS * level.keypoint_count, 48),
            nn.ReLU(),
            nn.Linear(48, 32),
            nn.ReLU(),
            nn.Linear(32, 1),
        )

    def _sample_features(
        self, camera: CameraFeatures, points: Tensor, directions: Tensor, radii: Tensor
    ) -> Tensor:
        """Return (n, channel, keypoint, pose) for (n, 3, keypoint * pose) points in the rig."""
        feature_map = camera.feature_maps[self.level.bank_index]
        linear_part = camera.projection[..., :3]
        homogeneous = linear_part @ points + camera.projection[..., 3:]
        depth = homogeneous[:, 2:].clamp_min(0.01)
        pixels = homogeneous[:, :2] / depth
        tangents = linear_part @ directions
        tangents = (tangents[:, :2] - pixels * tangents[:, 2:]) / camera.focal[:, None, None]
        x, y = tangents.clamp(-1.5, 1.5).unbind(1)
        log_width = (radii * camera.focal[:, None] / depth[:, 0] / 2).log().clamp(-2, 3)
        appearance = torch.stack(
            [x, y, x * x - y * y, 2 * x * y, x * x + y * y, log_width, log_width * log_width / 2], 1
        )
        columns, rows = ((pixels + 0.5) * (2 / STRIDE)).unbind(1)
        grid = torch.stack([columns / feature_map.shape[3], rows / feature_map.shape[2]], 2) - 1
        shape = (self.level.keypoint_count, -1)
        weights = (self.query @ appearance).unflatten(2, shape) + self.slots
        return F.grid_sample(feature_map, grid.unflatten(1, shape), align_corners=False) * weights

    def forward(self, cameras: list[CameraFeatures], keypoints: Tensor, poses: Tensor) -> Tensor:
        """Return the log likelihoods (n, m) of (n, m, 4, 4) poses of the shaft's base.

        keypoints is (n, k, 7): position, direction and radius, in meters.
        """
        with torch.autocast(poses.device.type, enabled=False):
            keypoints = keypoints[:, : self.level.keypoint_count]
            vectors = keypoints[..., :6].unflatten(2, (2, 3))
            offsets, directions = torch.einsum("nmij,nkdj->dnikm", poses[..., :3, :3], vectors)
            points = (offsets + poses[..., :3, 3].mT[:, :, None]).flatten(2)
            directions = directions.flatten(2)
            if self.level.tilt_rad == 0:
                directions = torch.zeros_like(directions)
            radii = keypoints[..., 6].repeat_interleave(poses.shape[1], 1)
            features = self._sample_features(cameras[0], points, directions, radii)
            for camera in cameras[1:]:
                features = features + self._sample_features(camera, points, directions, radii)
            scores: Tensor = self.mlp(features.flatten(1, 2).mT / len(cameras))[..., 0]
        return SCORE_GAIN * scores


class PoseNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = UNet(
            3, (16, 32, 48, 64), (0, 1, 2, 2), output_level=1, use_global_context=False
        )
        self.memories = nn.ModuleList(
            [ConvGru(48, RECURRENT_STATES[0][0]), ConvGru(64, RECURRENT_STATES[1][0])]
        )
        self.head = nn.Conv2d(32, BANK_COUNT * BANK_CHANNELS + _AUXILIARY_CHANNELS, 1)
        self.scorers = nn.ModuleList(PoseScorer(level) for level in PYRAMID_LEVELS)

    def forward(
        self, images: Tensor, states: list[Tensor] | None = None, frame_count: int = 1
    ) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Return the feature banks, the auxiliary logits, and the states for the next frame.

        images is (frame_count * n, 3, h, w), frame-major. The auxiliary logits (tool, shaft base,
        tip and handle) serve training only.
        """
        inputs = (4 * images - 1.5).contiguous(memory_format=torch.channels_last)
        levels = self.body.encode_levels(inputs)
        next_states = []
        for index, layer in enumerate(self.memories, -len(self.memories)):
            state = states[index] if states else None
            levels[index], next_state = layer(levels[index], state, frame_count)
            next_states.append(next_state)
        output = self.head(self.body.decode_levels(levels)).float().contiguous()
        *banks, auxiliary_logits = output.split(
            [BANK_CHANNELS] * BANK_COUNT + [_AUXILIARY_CHANNELS], 1
        )
        return banks, auxiliary_logits - 3, next_states
