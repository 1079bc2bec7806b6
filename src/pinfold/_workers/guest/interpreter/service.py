"""The service behind `Interpreter`: which function answers which request."""

import builtins
import os

from pinfold._workers.guest.interpreter import commands, display, figures, saved_state
from pinfold._workers.guest.interpreter.notebook import Notebook
from pinfold._workers.guest.interpreter.snapshots import Snapshots
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire import interpreter as requests


def prepare() -> None:
    """What is the same for every worker is done once, in the fork server."""
    given = list(os.environ)  # The Python layer would prepare an explanation for each name that a lookup misses.
    if "PYTHONUNBUFFERED" not in given:
        os.environ["PYTHONUNBUFFERED"] = "1"  # For the Pythons that the code starts.
    if "MPLBACKEND" not in given:
        figures.use_no_display()
    vars(builtins)["display"] = display.display
    display.install()
    figures.install()


def serve(worker: Worker) -> None:
    notebook = Notebook(worker)
    worker.serve(
        {
            requests.Enter: lambda request, _: notebook.attempt(lambda: notebook.enter(request.workspace)),
            requests.Run: notebook.run,
            requests.StopThreads: notebook.stop_threads,
            requests.Execute: lambda request, _: notebook.attempt(lambda: commands.execute(request)),
            requests.Freeze: Snapshots(worker, notebook).freeze,
            requests.Save: lambda request, _: notebook.attempt(lambda: saved_state.save(notebook)),
            requests.Load: lambda request, _: notebook.attempt(lambda: saved_state.load(notebook)),
        }
    )
    notebook.cells.close_loop()
