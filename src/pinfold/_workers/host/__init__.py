"""Runs in the application. Whatever it reads from a sandbox is hostile.

functions/, scopes         `@sandbox` and `sandboxes`
executor, eval_process     `Executor` and `eval-isolation=process`
interpreter/               `Interpreter`
isolate/                   `isolate`
shipping/                  what goes in
worker_sandbox, worker     the processes, and one exchange with a worker
channel, deadlines         reading and waiting
limits                     the errors that name a limit
questions, on_denial       asking the application before a refusal
event_loops                where the application's async functions run
results, records, logs     what comes out
"""
