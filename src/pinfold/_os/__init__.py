"""The OS layer.

    launcher ── supervisor ── [process 1 of the namespaces] ── the program

The launcher is the process that the user started. The supervisor answers trapped calls and keeps the limits. Whichever
of the two outlives the other kills the program's processes and removes the run folder.
"""
