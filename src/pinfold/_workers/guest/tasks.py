"""The service behind `Executor`, whose workers are forked ahead of their one task.

Most of a short task's time goes on copying the pages that a new process first writes to. So while a worker waits, it
goes once through the steps that every task takes.
"""

import gc
import marshal
import pickle

from pinfold._python.callers import call_as_program
from pinfold._workers.guest import calls, unpacking
from pinfold._workers.guest.link import encode_result, unpickle
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire.framing import join_if_small
from pinfold._workers.wire.protocol import Answer, RunTask, Unpacking

_PICKLE = [memoryview(pickle.dumps((RunTask({"": 0}), Unpacking, getattr)))]
_CODE = marshal.dumps((lambda: 0).__code__)


def serve(worker: Worker) -> None:
    _rehearse()
    calls.serve(worker)


def _rehearse() -> None:
    unpickle(_PICKLE)
    function = unpacking.make_function(_CODE, {}, {}, ())
    unpacking.fill_function(function, ({"__name__": ""}, {}, {}))
    join_if_small(encode_result(Answer.RESULT, call_as_program(function), records=True))  # type: ignore[arg-type]
    any(hasattr(cls, "__del__") for cls in set(map(type, gc.get_objects())))


_rehearse()  # What is looked up or cached at first use is then there for all workers.
