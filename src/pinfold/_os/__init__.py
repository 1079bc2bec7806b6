"""The OS layer: the boundary.

    launcher ── supervisor ── [process 1 of the namespaces] ── the program

`launcher` is the process that the user started. `supervisor` answers trapped calls and keeps the limits. Whichever of
the two outlives the other kills the program's processes and removes the run directory. `child` is the program's own
process until it is confined, and `providers` are the ways to start it. `linux` holds the kernel bindings.

A call is *trapped* when the seccomp filter hands it to the supervisor. The manual calls that a supervised call.

The modules at this level are shared. `plan`, `mount_layout` and `filter` do no I/O.
"""
