"""The service behind `Interpreter`: which function answers which request."""

from pinfold._workers.guest.interpreter.notebook import Notebook
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire import interpreter as requests


def serve(worker: Worker) -> None:
    notebook = Notebook(worker)
    worker.serve({requests.Run: notebook.run, requests.StopThreads: notebook.stop_threads})
    notebook.cells.close_loop()
