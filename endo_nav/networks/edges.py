"""The network that locates a tool's edge in a color profile across its contour.

Steel mirrors the drape, so the steepest color gradient is often most of a pixel from the edge.
For a thin shaft the network also gets the profile across the far edge, shifted by the known
width, so that it cannot mistake one edge for the other.
"""

from torch import Tensor, nn

from endo_nav.networks.edge_windows import INPUT_COUNT


class EdgeNetwork(nn.Module):
    """Maps a window to the edge's logit, its offset in samples, and that offset's log variance."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(INPUT_COUNT, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3)
        )

    def forward(self, windows: Tensor) -> Tensor:
        outputs: Tensor = self.layers(windows)
        return outputs.float()
