"""`beside_a_server.py COMMAND` runs COMMAND beside https://api.test, in a network namespace that has its address.

Then it prints the Authorization header of each request that arrived.
"""

import os
import subprocess
import sys

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../.."))
from gateway.stand_in import StandIn

with StandIn(os.environ["HOME"], name="api.test", address=("198.41.200.1", 443)) as api:
    status = subprocess.call(sys.argv[1:], env=os.environ | {"SSL_CERT_FILE": str(api.trust)})
print(*(request.headers["Authorization"] for request in api.seen))
sys.exit(status)
