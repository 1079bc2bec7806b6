"""The eval layer: source is checked against the policy's eval keys, rewritten to ask guards, and run by CPython.

check, rewrite, arithmetic   before it runs: what is refused, and where the guards go
attributes, modules, classes, matching, formatting, names, library   what the source can reach
budget, functions, lazy, operators, methods, text, memory            what it can spend
language, entry, program     one profile put together; `guarded_eval`; the program's `eval`, `exec` and `compile`
"""

from pinfold._eval.entry import evaluate_here, guarded_eval

__all__ = ["evaluate_here", "guarded_eval"]
