"""What Pinfold reads from this host so that `_policy` can decide: policy files, links, programs and system paths.

The launcher runs all of this unconfined. The Python layer uses `links` and `answers` inside the sandbox too.
"""
