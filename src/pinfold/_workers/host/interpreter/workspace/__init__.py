"""The application's side of a workspace, a directory that hostile code can change at any moment.

    directory.py   the only functions that turn a name into a descriptor, and the limits
    files.py       `py.files`, and which files a run has changed
    copies.py      copying a whole workspace, for snapshots and branches
    packages.py    `py.install`

Three rules hold throughout. A path is followed one name at a time from a directory's descriptor, and never through a
link. What has been opened is checked on its descriptor, so that no race can swap it, and no open waits. Every loop
over what the code made has a budget.
"""
