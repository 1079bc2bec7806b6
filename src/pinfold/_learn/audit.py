"""The audit log: one JSON line for each denial. Every field may be text that confined code chose."""

import json
import os
import sys
import time

from pinfold._errors import SandBoxError, printable
from pinfold._events import Event
from pinfold._learn.probes import is_optional_setting
from pinfold._learn.redaction import Redactor
from pinfold._policy import Policy
from pinfold._policy.isolation import packages

# What one run may add. Past half of it repeats are left out, so that a loop cannot bury a different denial.
MAX_BYTES = 8 * 1024 * 1024
_MAX_FIELD = 1024
# Opened anew, a redirected stream would get a position of its own, and a socket cannot be opened at all.
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


class AuditLog:
    def __init__(self, path: str, policy: Policy) -> None:
        self._path = path = os.fspath(path)
        sources = [*policy.sources, *(source for _, inner in packages(policy) for source in inner.sources)]
        if os.path.realpath(path) in map(os.path.realpath, sources):
            raise SandBoxError(f"the audit log {path!r} is a policy file; choose another name")
        # An earlier run may have left a link in a writable directory, to make us append to another file.
        no_link = 0 if path.startswith("/dev/") else os.O_NOFOLLOW
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | no_link
            self._descriptor = os.dup(_STREAMS[path]) if path in _STREAMS else os.open(path, flags, 0o600)
        except OSError as error:
            cause = "it is a symbolic link" if no_link and os.path.islink(path) else error.strerror
            raise SandBoxError(f"cannot write the audit log {path!r}: {cause}") from None
        self._without_secrets = Redactor(policy)
        self._size = 0
        self._dropped = 0
        self._seen: set[int] = set()
        self._failed = False

    def observe(self, event: Event) -> None:
        denial = event.denial
        if denial is None or is_optional_setting(event):
            return
        # A limit is reported by the supervisor, once, and is what a flood would most like to hide.
        ends_run = event.layer == "kernel" and denial.action == "limit" and hash(denial) not in self._seen
        if not ends_run and (self._size >= MAX_BYTES or (self._size >= MAX_BYTES // 2 and hash(denial) in self._seen)):
            self._dropped += 1
            return
        self._seen.add(hash(denial))
        names = ("action", "target", "reason", "suggestion", "rule", "origin", "who")
        fields = zip(names, map(self._redact, (*denial.to_data(), event.who)), strict=True)
        self._write({**dict(fields), "layer": event.layer})

    def close(self, complete: bool) -> None:
        if self._dropped:
            self._write(
                {"action": "dropped", "count": self._dropped, "reason": "this run reached the log's size limit"}
            )
        os.close(self._descriptor)

    def _redact(self, text: str) -> str:
        text = self._without_secrets(text)
        if len(text) > _MAX_FIELD:
            text = text[:_MAX_FIELD] + "..."
        return text.encode("utf-8", "backslashreplace").decode()  # Strict JSON readers refuse lone surrogates.

    def _write(self, record: dict[str, object]) -> None:
        now = time.time()
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03}Z"
        line = json.dumps({"time": stamp, **record}).encode() + b"\n"
        self._size += len(line)
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError as error:
            if not self._failed:
                print(
                    printable(f"pinfold: the audit log '{self._path}' is incomplete: {error.strerror}"), file=sys.stderr
                )
            self._failed = True
