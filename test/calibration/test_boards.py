import av
import numpy as np
import pytest

from endo_nav.calibration.boards import Board
from endo_nav.ingest.raw_image import RawImage


@pytest.mark.parametrize(
    "specification", ["chessboard:4x3", "circles:5x4", "asymmetric-circles:3x7", "charuco:5x4"]
)
def test_a_drawn_board_is_detected_as_its_own_kind(specification):
    board = Board.parse_specification(specification)
    image = np.ascontiguousarray(board.draw_image()[::3, ::3])
    detection = board.detect_in_image(RawImage(0, av.VideoFrame.from_ndarray(image, "gray")))
    assert detection is not None
    # The drawing has the proportions of the board's points.
    pixel_distances = np.linalg.norm(detection.pixels[1:] - detection.pixels[0], axis=1)
    scales = pixel_distances / np.linalg.norm(detection.points[1:] - detection.points[0], axis=1)
    assert scales == pytest.approx(scales.mean(), rel=0.02)
