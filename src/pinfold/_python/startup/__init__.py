"""How an interpreter joins the sandbox: through `boot/sitecustomize.py`, or through `run_main` under -I, -E or -S."""
