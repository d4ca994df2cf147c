"""Progress bars, on standard error and only where someone watches."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


def progress_display() -> progress.Progress:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )


@contextlib.contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    with progress_display() as display:
        task = display.add_task(description, total=total)
        yield lambda: display.advance(task)
