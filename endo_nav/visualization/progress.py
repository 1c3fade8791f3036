"""Progress bars on a terminal's standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

if TYPE_CHECKING:
    from endo_nav.tracking.estimate import Estimate


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a function of a description, the completed count and the total (None if unknown)."""
    console = Console(stderr=True)
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not (enabled and console.is_terminal),
    ) as progress:
        task_id = progress.add_task("starting", total=None)

        def update_progress(description: str, completed_count: int, total: int | None) -> None:
            total = total and max(total, completed_count)
            progress.update(
                task_id, description=description, completed=completed_count, total=total
            )

        yield update_progress


@contextmanager
def show_frame_progress(enabled: bool = True) -> Iterator[Callable[["Estimate", int | None], None]]:
    """Yield an on_frame callback, which counts frames and shows the tracking state."""
    with show_progress(enabled) as update_progress:
        frame_counts = count(1)

        def show_estimate(estimate: "Estimate", total: int | None) -> None:
            update_progress(f"{estimate.state} {estimate.reason}", next(frame_counts), total)

        yield show_estimate
