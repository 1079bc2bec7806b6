"""Makes the libraries that ignore `SSL_CERT_FILE` trust the HTTP gateway, as all others do through that variable."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def patch_certifi(module: "Any") -> None:
    """`where()` answers with this global once it is set."""
    if bundle := os.environ.get("SSL_CERT_FILE"):
        module._CACERT_PATH = bundle


def patch_pycurl(module: "Any") -> None:
    original, bundle = getattr(module, "Curl", None), os.environ.get("SSL_CERT_FILE")
    if not bundle or original is None or hasattr(original, "_trusts_gateway"):
        return

    def start(self: "Any") -> None:
        self.setopt(module.CAINFO, bundle)

    def reset(self: "Any") -> None:
        original.reset(self)
        start(self)

    members = {"__init__": start, "reset": reset, "__module__": "pycurl", "_trusts_gateway": True}
    module.Curl = type("Curl", (original,), members)
