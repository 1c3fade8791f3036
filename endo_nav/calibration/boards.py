"""Calibration boards and their detection in images."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from endo_nav.ingest.raw_image import RawImage
from endo_nav.runtime.arrays import Array
from endo_nav.runtime.errors import InputError

BOARD_KINDS = ("chessboard", "circles", "asymmetric-circles", "charuco")
_MIN_CHARUCO_CORNER_COUNT = 8
_TARGET_IMAGE_COUNT = 150  # a longer recording is subsampled to about this many
_SQUARE_SIZE_PX = 200  # of a drawn board
_DEFAULT_STRIDE = 5  # for a recording of unknown length


@dataclass(frozen=True)
class BoardDetection:
    stamp_ns: int
    points: Array  # (point, 3) on the board, in metres
    pixels: Array  # (point, 2)
    gray_image: Array | None = None  # only for circle grids, whose centers are refined later


@dataclass(frozen=True)
class Board:
    kind: str
    columns: int
    rows: int
    spacing_m: float = 0.01

    @classmethod
    def parse_specification(cls, text: str, spacing_mm: float = 10.0) -> Self:
        """Parse KIND:COLUMNSxROWS."""
        pattern = rf"({'|'.join(BOARD_KINDS)}):(\d{{1,2}})[x\u00d7](\d{{1,2}})"
        match = re.fullmatch(pattern, text.strip().lower())
        if match is None or min(int(match[2]), int(match[3])) < 3:
            raise InputError(
                f"--board is '{text}'; it must be KIND:COLUMNSxROWS with 3 to 99 of each, "
                f"where KIND is one of {', '.join(BOARD_KINDS)}"
            )
        return cls(match[1], int(match[2]), int(match[3]), spacing_mm / 1000)

    def make_charuco_board(self) -> cv2.aruco.CharucoBoard:
        dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_1000)
        return cv2.aruco.CharucoBoard(
            (self.columns, self.rows), self.spacing_m, 0.75 * self.spacing_m, dictionary
        )

    def _make_grid_indices(self) -> Array:
        """Return (point, 2): the x and y of each corner or circle, in units of spacing_m."""
        rows, columns = np.divmod(np.arange(self.columns * self.rows), self.columns)
        if self.kind == "asymmetric-circles":
            columns = 2 * columns + rows % 2
        return np.c_[columns, rows]

    def draw_image(self) -> Array:
        """Return a grayscale image of the board, with a white margin."""
        size = _SQUARE_SIZE_PX
        if self.kind == "charuco":
            image_size = ((self.columns + 1) * size, (self.rows + 1) * size)
            return self.make_charuco_board().generateImage(image_size, marginSize=size // 2)
        if self.kind == "chessboard":
            squares = 255 * (np.indices((self.rows + 1, self.columns + 1)).sum(0) % 2)
            image: Array = np.kron(squares.astype(np.uint8), np.ones((size, size), np.uint8))
            return np.pad(image, size, constant_values=255)
        # The columns of an asymmetric grid are two units apart.
        unit_px = size if self.kind == "circles" else size // 2
        centers = size + unit_px * self._make_grid_indices()
        width, height = (centers.max(0) + size + 1).tolist()
        image = np.full((height, width), 255, np.uint8)
        for center in centers.tolist():
            cv2.circle(image, center, size // 5, 0, cv2.FILLED, cv2.LINE_AA)
        return image

    def _detect_charuco(self, stamp_ns: int, gray_image: Array) -> BoardDetection | None:
        board = self.make_charuco_board()
        pixels, ids, _, _ = cv2.aruco.CharucoDetector(board).detectBoard(gray_image)
        if (
            ids is None
            or len(ids) < _MIN_CHARUCO_CORNER_COUNT
            or board.checkCharucoCornersCollinear(ids)
        ):
            return None
        points = np.array(board.getChessboardCorners())[ids.ravel().astype(int)]
        return BoardDetection(stamp_ns, points, pixels.reshape(-1, 2))

    def detect_in_image(self, image: RawImage) -> BoardDetection | None:
        gray_image = cv2.cvtColor(image.convert_to_rgb(), cv2.COLOR_RGB2GRAY)
        if self.kind == "charuco":
            return self._detect_charuco(image.stamp_ns, gray_image)
        size = (self.columns, self.rows)
        if self.kind == "chessboard":
            flags = cv2.CALIB_CB_ACCURACY | cv2.CALIB_CB_EXHAUSTIVE
            is_detected, pixels = cv2.findChessboardCornersSB(gray_image, size, flags=flags)
        else:
            is_symmetric = self.kind == "circles"
            flags = cv2.CALIB_CB_SYMMETRIC_GRID if is_symmetric else cv2.CALIB_CB_ASYMMETRIC_GRID
            is_detected, pixels = cv2.findCirclesGrid(gray_image, size, flags=flags)
        if not is_detected:
            return None
        points = self.spacing_m * np.pad(self._make_grid_indices(), ((0, 0), (0, 1)))
        return BoardDetection(
            image.stamp_ns,
            points.astype(np.float32),
            pixels.reshape(-1, 2),
            None if self.kind == "chessboard" else gray_image,
        )

    def detect_in_images(
        self, images: Iterable[RawImage], image_count: int | None
    ) -> tuple[list[BoardDetection], tuple[int, int]]:
        """Return the detections in evenly spaced images, and the images' width and height."""
        stride = max(image_count // _TARGET_IMAGE_COUNT, 1) if image_count else _DEFAULT_STRIDE
        sizes = set()
        detections = []
        for index, image in enumerate(images):
            if index % stride == 0:
                sizes.add((image.pixels.width, image.pixels.height))
                if detection := self.detect_in_image(image):
                    detections.append(detection)
        if len(sizes) != 1:
            raise InputError(f"the images have {len(sizes)} different sizes; they must have one")
        return detections, sizes.pop()
