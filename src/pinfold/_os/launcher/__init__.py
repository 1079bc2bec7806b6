"""Starts sandboxes. All of it runs unconfined, and only the keeper reads anything that confined code wrote.

main, preparation             the launcher's life, and how it prepares a job
handle, spawning              an application's side of a sandbox
template, template_process    the process from which an application's sandboxes are forked
template_memory               lays out that process's memory, so that its forks stay small
for_application               the launcher of a sandbox that cannot be forked
packages, package_jobs        the keeper, which starts the sandboxes of isolated packages
"""
