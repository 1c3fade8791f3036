"""Numbered files: their order, their series and the gaps in their numbers."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median_low

from endo_nav.runtime.errors import InputError

_NUMBER_PATTERN = r"[0-9]+(?:\.[0-9]+)?"


def make_natural_sort_key(path: Path) -> list[tuple[str, Decimal]]:
    """Sort frame2 before frame10, and 1.25 before 1.5."""
    parts = re.findall(rf"([^0-9]*)({_NUMBER_PATTERN})?", path.stem)
    return [(text.casefold(), Decimal(number or -1)) for text, number in parts]


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the visible files whose names end in one of `suffixes`, in natural order."""
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(
        (path for path in paths if path.name.lower().endswith(tuple(suffixes)) and path.is_file()),
        key=make_natural_sort_key,
    )


def group_series(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group files by their name, with N in place of each number."""
    series = defaultdict(list)
    for path in paths:
        stem = re.sub(_NUMBER_PATTERN, "N", path.stem.casefold())
        series[stem + path.suffix.lower().replace("jpeg", "jpg")].append(path)
    return series


def compute_number_steps(paths: list[Path]) -> list[Decimal] | None:
    """Return the increments of the one number that varies, or None if several vary."""
    numbers = [tuple(map(Decimal, re.findall(_NUMBER_PATTERN, path.stem))) for path in paths]
    if len(set(map(len, numbers))) > 1:
        return None
    columns = [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
    return [after - before for before, after in pairwise(columns[0])] if len(columns) == 1 else None


def compute_frame_indices(paths: list[Path]) -> list[int]:
    """Return each file's frame index from 0, so that a missing file leaves a gap.

    The numbers may have a constant stride, or be timestamps.
    """
    for before, after in pairwise(paths):
        if make_natural_sort_key(before) == make_natural_sort_key(after):
            raise InputError(f"{before} and {after.name} have the same number: remove one")
    steps = compute_number_steps(paths)
    if not steps:
        return list(range(len(paths)))
    stride = min(steps)
    if (
        any(step / stride != round(step / stride) for step in steps)
        or median_low(steps) > 4 * stride
    ):
        stride = median_low(steps)
    return [0, *accumulate(max(1, round(step / stride)) for step in steps)]


def validate_single_recording(paths: list[Path], kind: str) -> None:
    """Refuse files that are not the consecutive parts of one recording."""
    names = {re.sub(r"[\W\d_]", "", path.name.partition(".")[0].casefold()) for path in paths}
    if len(names) > 1:
        examples = ", ".join(path.name for path in paths[:4])
        raise InputError(
            f"{paths[0].parent} holds {kind} of more than one recording ({examples}): "
            "give one file, or a directory with the parts of one recording"
        )
    steps = compute_number_steps(paths) or []
    # Larger steps are times of day or a vendor's chapter codes.
    if steps and 1 < max(steps) < 20:
        index = steps.index(max(steps))
        raise InputError(f"a part is missing between {paths[index]} and {paths[index + 1].name}")
