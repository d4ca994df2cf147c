"""Progress bars for a terminal or a notebook. Nothing is written to a file or a pipe."""

import contextlib
import dataclasses
import html
import importlib
import threading
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

_SECONDS_BEFORE_SHOWING = 1.0  # The delay keeps a loop of quick calls from flickering.
_SECONDS_BETWEEN_FRAMES = 0.25
_one_bar_at_a_time = threading.Lock()  # Of nested or concurrent bars, only the first is shown.


def progress_display() -> progress.Progress:
    """Return a rich display for progress bars on standard error, disabled unless in a terminal."""
    console = Console(
        stderr=True, markup=False, highlight=False, soft_wrap=True, force_jupyter=False
    )
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal and console.file.isatty()),
    )


@dataclasses.dataclass
class ProgressBar:
    """The state of a progress bar, which the working thread updates and another thread draws.

    Attributes:
        description: What is being done.
        total: The amount of work in all. If it is None, the bar shows only that work goes on.
        done: The amount of work that is finished.
        started: The value of `time.monotonic()` at the start.
    """

    description: str
    total: float | None
    done: float = 0
    started: float = dataclasses.field(default_factory=time.monotonic)

    def advance(self, amount: float = 1) -> None:
        """Record that a further `amount` of the work is finished."""
        self.done += amount

    @property
    def label(self) -> str:
        """The text beside the bar: its description and the seconds elapsed."""
        return f"{self.description}, {time.monotonic() - self.started:.0f} s"

    @property
    def share(self) -> float | None:
        """The fraction of the work that is finished, or None if the total is unknown.

        It never exceeds 0.99, since the total may be an estimate.
        """
        return min(self.done / self.total, 0.99) if self.total else None


def _show_in_terminal(bar: ProgressBar, finished: threading.Event) -> None:
    """Keep redrawing `bar` in the terminal until the event `finished` is set."""
    with progress_display() as display:
        task = display.add_task(bar.label, total=1 if bar.total else None)
        while not finished.wait(_SECONDS_BETWEEN_FRAMES):
            display.update(task, description=bar.label, completed=bar.share)


def _show_in_notebook(bar: ProgressBar, finished: threading.Event) -> None:
    """Keep redrawing `bar` in a Jupyter notebook until the event `finished` is set.

    It is drawn as HTML's own progress element, since rich's bar would need ipywidgets there.
    """
    display = importlib.import_module("IPython.display").display

    def frame() -> dict[str, str]:
        value = "" if bar.share is None else f' value="{bar.share:.3f}"'
        return {"text/html": f"<progress{value}></progress> {html.escape(bar.label)}"}

    handle = display(frame(), raw=True, display_id=True)
    while not finished.wait(_SECONDS_BETWEEN_FRAMES):
        handle.update(frame(), raw=True)
    handle.update({"text/html": "", "text/plain": ""}, raw=True)


@contextlib.contextmanager
def progress_bar(description: str, total: float | None = None) -> Iterator[ProgressBar]:
    """Show a progress bar while the `with` block runs, once it has taken over a second.

    Args:
        description: What is being done.
        total: The amount of work in all, or None if it is unknown.

    Yields:
        The bar, for the block to advance. It disappears when the block ends.
    """
    bar, finished = ProgressBar(description, total), threading.Event()
    is_notebook = Console().is_jupyter
    is_watched = is_notebook or not progress_display().disable
    if not is_watched or not _one_bar_at_a_time.acquire(blocking=False):
        yield bar
        return

    def show() -> None:
        if finished.wait(_SECONDS_BEFORE_SHOWING):
            return
        if is_notebook:
            _show_in_notebook(bar, finished)
        else:
            _show_in_terminal(bar, finished)

    painter = threading.Thread(target=show, daemon=True)
    painter.start()
    try:
        yield bar
    finally:
        finished.set()
        _one_bar_at_a_time.release()
        painter.join()
