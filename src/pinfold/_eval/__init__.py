"""The eval layer: source is checked against the policy's eval keys, rewritten to ask guards, and run by CPython.

Some words recur. The *source* is the untrusted text, and the *caller* is the application that evaluates it. To *price*
an operation is to estimate its time or memory before it runs, and to refuse it if that would pass a budget. A
*stand-in* is what the source gets in place of a builtin or a library's object that needs such a guard.

Each part imports only from those before it:

reports, disguises      where denials go, and how a stand-in passes for the real thing
budgets/                what the source can spend
permissions             what one profile allows
runtime/                what it can reach: attributes, classes and modules
library/                the builtins and the standard library as it sees them
compile/                before it runs: what is refused, and where the guards go
language                one profile put together
dynamic_code            `eval`, `exec` and `compile` with their own signatures
evaluation              one string with the caller's names
variables, program      the state of an `Evaluator`, and the program's `eval` under `pinfold run`
"""

from pinfold._eval.evaluation import evaluate_here

__all__ = ["evaluate_here"]
