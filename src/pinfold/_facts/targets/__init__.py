"""What a command or another Python needs in order to start, found by reading its files. Nothing of it is run.

`command` follows `#!` lines, `elf` reads a binary's header, and `python` finds an interpreter's installation. All of
that may have been written by an earlier confined run, so they only report what the files say. `grants` decides how much
of it to believe. A plain `pinfold run` imports none of this.
"""
