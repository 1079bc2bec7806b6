"""The service behind `Interpreter`: which function answers which request."""

from pinfold._workers.guest.interpreter import commands, saved_state
from pinfold._workers.guest.interpreter.notebook import Notebook
from pinfold._workers.guest.interpreter.snapshots import Snapshots
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire import interpreter as requests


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
