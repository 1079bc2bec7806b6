"""Observers of a run, in the supervisor's process. They are fed events, and decide nothing about the sandbox.

    summary.Summary     every run of the command line: what a failed run was refused
    audit.AuditLog      one line for each refusal
    learner.Learner     `observations` gathers the accesses, `needs` turns them into rules, `render` into text

Every run may load the first, so nothing is imported here.
"""
