"""Progress bars for a terminal or a notebook. Nothing is written where nobody watches."""

import contextlib
import dataclasses
import html
import importlib
import threading
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

_SECONDS_BEFORE_SHOWING = 1.0  # So that a loop of quick calls does not flicker.
_SECONDS_BETWEEN_FRAMES = 0.25
_screen = threading.Lock()  # Of nested or simultaneous calls, only the first has a bar.


def progress_display() -> progress.Progress:
    """Returns a display of several bars on standard error, which is silent unless a terminal."""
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
class Bar:
    """How much of some work is `done`. Without a `total`, the bar only shows that it goes on."""

    description: str
    total: float | None
    done: float = 0
    started: float = dataclasses.field(default_factory=time.monotonic)

    def advance(self, amount: float = 1) -> None:
        self.done += amount

    @property
    def label(self) -> str:
        return f"{self.description}, {time.monotonic() - self.started:.0f} s"

    @property
    def share(self) -> float | None:
        """The share that is done. A total may be an estimate, so this stays short of 1."""
        return min(self.done / self.total, 0.99) if self.total else None


def _show_in_terminal(bar: Bar, finished: threading.Event) -> None:
    with progress_display() as display:
        task = display.add_task(bar.label, total=1 if bar.total else None)
        while not finished.wait(_SECONDS_BETWEEN_FRAMES):
            display.update(task, description=bar.label, completed=bar.share)


def _show_in_notebook(bar: Bar, finished: threading.Event) -> None:
    """Draws HTML's own progress element, since rich's bar would need ipywidgets there."""
    display = importlib.import_module("IPython.display").display

    def frame() -> dict[str, str]:
        value = "" if bar.share is None else f' value="{bar.share:.3f}"'
        return {"text/html": f"<progress{value}></progress> {html.escape(bar.label)}"}

    handle = display(frame(), raw=True, display_id=True)
    while not finished.wait(_SECONDS_BETWEEN_FRAMES):
        handle.update(frame(), raw=True)
    handle.update({"text/html": "", "text/plain": ""}, raw=True)


@contextlib.contextmanager
def progress_bar(description: str, total: float | None = None) -> Iterator[Bar]:
    """Yields a bar to advance, which shows if the block takes over a second, and then goes."""
    bar, finished = Bar(description, total), threading.Event()
    is_notebook = Console().is_jupyter
    if not ((is_notebook or not progress_display().disable) and _screen.acquire(blocking=False)):
        yield bar
        return

    def show() -> None:
        if not finished.wait(_SECONDS_BEFORE_SHOWING):
            (_show_in_notebook if is_notebook else _show_in_terminal)(bar, finished)

    painter = threading.Thread(target=show, daemon=True)
    painter.start()
    try:
        yield bar
    finally:
        finished.set()
        _screen.release()
        painter.join()
