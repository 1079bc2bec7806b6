"""The service behind `eval-isolation=process`: one evaluation, in a process whose memory is capped."""

import io
import os
import resource
import sys

from pinfold._errors import Denial, EvalInterrupted
from pinfold._eval import evaluate_here
from pinfold._policy import Policy
from pinfold._workers.guest.link import Link, encode_result, unpickle
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_description import describe
from pinfold._workers.wire.protocol import Answer

_HEADROOM = 64 * 2**20  # For imports, and for encoding the result.


class _Printed(io.TextIOBase):
    def __init__(self, link: Link) -> None:
        self._link = link

    def write(self, text: str) -> int:
        self._link.send(Answer.LOG, text)
        return len(text)


def serve(worker: Worker) -> None:
    try:
        _answer_one(worker.link)
        os._exit(0)
    finally:
        os._exit(1)


def _answer_one(link: Link) -> None:
    (policy, source, profile, mode, max_alloc), pickled = link.receive()
    sys.stdout = _Printed(link)
    try:
        names = unpickle(pickled)
        limit = _data_size() + 2 * max_alloc + _HEADROOM
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        try:
            value = evaluate_here(Policy.from_data(policy), source, names, profile, mode)
            answer = encode_result(Answer.RESULT, value)
        except EvalInterrupted as error:
            if not isinstance(error.__cause__, MemoryError):
                raise
            reason = f"it needed more than {max_alloc:,} bytes"
            raise EvalInterrupted(Denial("eval", "the source", reason, f"eval-max-alloc={2 * max_alloc}")) from None
    except BaseException as error:
        answer = encode(Answer.ERROR, describe(error))
    link.write(answer)


def _data_size() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[5]) * resource.getpagesize()
    except OSError:
        return 4 * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Reserved memory is several times that.
