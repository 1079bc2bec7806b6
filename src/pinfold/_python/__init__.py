"""The Python layer. It runs inside the sandbox, so nothing outside relies on it.

It is advisory: it explains refusals, and stops mistakes and misuse. It holds no rules. Each operation takes four steps:

1. A trap catches it: the audit hook (`hook`), or a replacement for a function that raises no event (`wrapping`).
   `traps` lists them all, and `startup` gets them installed before the program's first line.
2. A guard finds out what is being done, and `callers` finds out by whom. There is one guard each for `files`,
   `network`, `imports`, sensitive `calls`, `dynamic_code` and the `environment`.
3. `pinfold._policy` decides. In a run that asks, `asking` takes a refusal to the supervisor, which may lift it.
4. The guard raises an exception that explains a refusal, and `denials` reports it.

`isolation`, which serves `isolate=` rules, is no guard, and is installed even with `py-sandbox=false`.

Every confined interpreter pays for each module that is imported at its start. So a guard that a program may never need
is imported by its trap, at the first use.
"""
