"""The half of `Interpreter` that is in the application."""

from pinfold._workers.host.interpreter.interpreter import AsyncInterpreter, Interpreter, RunResult

__all__ = ["AsyncInterpreter", "Interpreter", "RunResult"]
