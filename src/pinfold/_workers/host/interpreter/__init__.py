"""The half of `Interpreter` that is in the application. `interpreter.py` is the place to start."""

from pinfold._workers.host.interpreter.asynchronous import AsyncInterpreter
from pinfold._workers.host.interpreter.interpreter import Interpreter
from pinfold._workers.host.interpreter.result import RunResult

__all__ = ["AsyncInterpreter", "Interpreter", "RunResult"]
