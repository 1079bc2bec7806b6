"""The former name of `main`, for the supervisor."""

from pinfold._workers.guest.main import main

main()
