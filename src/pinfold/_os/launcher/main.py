"""The process that the user started. To its parent it must look like the program itself.

It forks the supervisor, prepares the job, and sends it over a pipe. From then on it only waits for signals and passes
them down the same pipe. It ends as the program did, by the same signal if need be. If the supervisor dies first, the
launcher inherits the program's processes, kills them and removes the run directory.
"""

import _signal
import gc
import os
import sys

from pinfold._errors import SandBoxError
from pinfold._os import run_directory
from pinfold._os.job import CANNOT_START, READY, PreparedJob, frame, read_frame, say, why_not_started

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from pinfold._os.control import Application
    from pinfold._os.job import Job

_STOPS = (_signal.SIGTSTP, _signal.SIGTTIN, _signal.SIGTTOU)


def run(make_job: "Callable[[], Job]", application: "Application | None" = None) -> "NoReturn":
    """Run a job, and end as its program did. This process must have no other thread.

    The fork comes first: we read the policy and place it on the host while the supervisor loads the kernel bindings.
    """
    gc.disable()  # All that start-up makes is kept, so a collection would only take time.
    try:
        status = _watch(make_job, application)
    except OSError as error:
        say(why_not_started(error))
        status = CANNOT_START
    if status < 0:
        _die_of(-status)
    os._exit(status if status >= 0 else 128 - status)


def _watch(make_job: "Callable[[], Job]", application: "Application | None") -> int:
    _import_only_the_standard_library()
    _keep_descriptors_out()
    directory = run_directory.choose()
    every_signal = _signal.valid_signals()
    blocked_before = list(_signal.pthread_sigmask(_signal.SIG_BLOCK, every_signal))
    _signal.signal(_signal.SIGCHLD, lambda number, frame: None)  # If it were ignored, no status could be collected.
    orders, orders_end = os.pipe()
    result, result_end = os.pipe()
    supervisor = os.fork()
    if supervisor == 0:
        try:
            os.close(orders_end)
            os.close(result)
            from pinfold._os.supervisor.main import Launcher, supervise

            status = supervise(directory, lambda: _receive_job(orders), Launcher(orders), application, blocked_before)
            os.write(result_end, b"%d" % status)
        except BrokenPipeError:
            pass  # The launcher was killed.
        except BaseException as error:
            import traceback

            traceback.print_exception(error)
        finally:
            os._exit(0)
    os.close(orders)
    from pinfold._os.launcher import preparation

    try:
        _send(orders_end, frame(vars(preparation.prepare(make_job(), directory))))
    except (SandBoxError, OSError) as error:
        _send(orders_end, frame(why_not_started(error)))
    from pinfold._os import process_tree

    unrelated = set(process_tree.children()) - {supervisor}  # As after `job & exec pinfold run`.
    process_tree.adopt_orphans()
    _send(orders_end, READY)
    # A reader must see the end of a stream when the program closes it.
    for descriptor in (0, 1, result_end, *([3, application.control] if application else [])):
        os.close(descriptor)
    witness = _Witness(orders_end)
    while True:
        number = _signal.sigwait(every_signal)
        if os.waitpid(supervisor, os.WNOHANG)[0]:
            break
        if number not in (_signal.SIGCHLD, _signal.SIGPIPE):  # SIGPIPE comes from our own writes.
            _send(orders_end, bytes([number, witness.also_got(number)]))
    witness.dismiss()
    os.set_blocking(result, False)
    try:
        return int(os.read(result, 16))
    except (BlockingIOError, ValueError):
        process_tree.kill_children(spare=unrelated)
        run_directory.remove(directory)
        say("the supervisor died, so the program was killed")
        return CANNOT_START


def _receive_job(orders: int) -> PreparedJob:
    """In the supervisor. The launcher sends the prepared job, or the reason why there is none."""
    message = read_frame(orders)
    if not isinstance(message, dict):
        raise SandBoxError(message or "")
    job = PreparedJob(**message)
    if job.for_keeper:
        from pinfold._os.launcher.packages import Keeper

        job.keeper = Keeper(job, run)
    return job


def _send(orders_end: int, order: bytes) -> None:
    try:
        while order:
            order = order[os.write(orders_end, order) :]
    except BrokenPipeError:
        pass  # The supervisor has ended, and its SIGCHLD is on the way.


class _Witness:
    """Tells a signal for the whole process group, which the program has got too, from one for the launcher alone.

    The kernel does not say which it was. So an idle process stays in the group, with every signal blocked.
    """

    def __init__(self, orders_end: int) -> None:
        questions, self._questions_end = os.pipe()
        self._answers, answers_end = os.pipe()
        try:
            self._pid = os.fork()
        except OSError:
            self._pid = -1
        if self._pid == 0:
            try:
                for descriptor in (2, orders_end, self._questions_end):
                    os.close(descriptor)
                while question := os.read(questions, 1):
                    got = question[0] in _signal.sigpending() and _signal.sigwait([question[0]])
                    os.write(answers_end, bytes([bool(got)]))
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answers_end)

    def also_got(self, number: int) -> bool:
        if number == _signal.SIGCONT and self._pid > 0:
            os.kill(self._pid, number)  # It may have been stopped with the group.
        try:
            os.write(self._questions_end, bytes([number]))
        except BrokenPipeError:
            return False
        got = os.read(self._answers, 1) == b"\1"
        # SIGCONT wipes out a pending stop signal, the witness's too. Such a stop is over in any case.
        return got or (number in _STOPS and _signal.SIGCONT in _signal.sigpending())

    def dismiss(self) -> None:
        if self._pid > 0:
            os.kill(self._pid, _signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _import_only_the_standard_library() -> None:
    """We run unconfined and import late, while `sys.path` may hold directories that the program can write to."""
    standard_library = os.path.dirname(os.__file__)
    sys.path[:] = [entry or os.getcwd() for entry in sys.path]
    for entry in sys.path:
        if not (entry + "/").startswith(standard_library + "/") and not entry.startswith(sys.base_exec_prefix + "/lib"):
            sys.path_importer_cache[entry] = None


def _keep_descriptors_out() -> None:
    for name in os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"):
        if int(name) > 2:
            try:
                os.set_inheritable(int(name), False)
            except OSError:
                pass  # That of the listing itself.
    # A closed standard stream stays closed for the program, and meanwhile none of our descriptors takes its number.
    while (placeholder := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(placeholder)


def _die_of(number: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        _signal.signal(number, _signal.SIG_DFL)
    except (OSError, ValueError):
        pass  # SIGKILL and libc's own signals have no handler to remove.
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
