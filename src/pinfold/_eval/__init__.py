"""The eval layer: source is checked against the policy's eval keys, rewritten to ask guards, and run by CPython.

Each part imports only from those before it:

reports, permissions    where denials go, and what one profile allows
budgets/                what the source can spend
runtime/                what it can reach: attributes, classes and modules
library/                the builtins and the standard library as it sees them
compile/                before it runs: what is refused, and where the guards go
language                one profile put together
dynamic_code            `eval`, `exec` and `compile` with their own signatures
evaluation, program     the ways in: a string with the caller's names, and the program's `eval` under `pinfold run`
"""

from pinfold._eval.evaluation import evaluate_here

__all__ = ["evaluate_here"]
