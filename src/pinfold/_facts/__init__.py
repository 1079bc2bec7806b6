"""What Pinfold reads from this host so that `_policy` can decide: policy files, links, programs and system paths.

The launcher and the supervisor run this unconfined. The Python layer uses parts of it inside the sandbox too, such as
`links`, `answers` and `name_files`.
"""
