"""The result of inspecting one input."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import cv2

from endo_nav.io.files import write_atomically
from endo_nav.runtime.arrays import Array


@dataclass
class Inspection:
    """Named lines of text, and an optional RGB image."""

    rows: list[tuple[str, str]] = field(default_factory=list)
    image: Array | None = None

    def add_rows(self, name: str, *values: str) -> None:
        self.rows += [(name, value) for value in values]

    def write_image(self, path: Path) -> Path:
        """Write the image to `path`, or into it unless it ends in .png. Return the file's path.

        A number is appended to the name of an existing file.
        """
        assert self.image is not None
        if path.suffix.lower() != ".png":
            path /= "inspect.png"
        numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
        if path.exists():
            path = next(each for each in numbered_paths if not each.exists())
        write_atomically(path, cv2.imencode(".png", self.image[..., ::-1])[1].tobytes())
        return path


def format_point(point: Iterable[float]) -> str:
    return f"({', '.join(f'{value:.1f}' for value in point)})"


def format_size(size: Iterable[float]) -> str:
    return " x ".join(f"{value:.4g}" for value in size)
