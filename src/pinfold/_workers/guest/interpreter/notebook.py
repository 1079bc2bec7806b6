"""What surrounds each run: its inputs, interruption and denials, and the answer that reports them."""

import contextlib
import os
import sys
import types
from collections.abc import Callable

from pinfold._errors import Denial, SandBoxProtocolError
from pinfold._python import callers, denials
from pinfold._workers.guest.interpreter import display, figures, interrupts, magics
from pinfold._workers.guest.interpreter.cells import Cells
from pinfold._workers.guest.interpreter.streams import Streams
from pinfold._workers.guest.interpreter.tools import Tools
from pinfold._workers.guest.link import Pickled, encode_result, unpickle
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire.decode import decode
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_description import describe
from pinfold._workers.wire.format import HEADER, Unsendable
from pinfold._workers.wire.framing import Parts, read_header
from pinfold._workers.wire.interpreter import PACKAGES, Outcome, Run, StopThreads
from pinfold._workers.wire.protocol import Answer

_MAX_DENIALS = 100
_CHECKED_SIZE = 2**20
_ATOMS = frozenset({type(None), bool, int, float, str})
_PLAIN = frozenset({bytes, list, tuple, dict, set, frozenset})


class Notebook:
    def __init__(self, worker: Worker) -> None:
        self.namespace = vars(sys.modules["__main__"])
        self.cells = Cells(self.namespace)
        self.streams = Streams()
        self.tools = Tools(worker, self.namespace)
        self.workspace: str | None = None
        self._import_path: list[str] = []
        self._denials: dict[Denial, None] = {}
        self._earlier_threads: set[int] = set()
        denials.listen(self._note)
        interrupts.listen()
        magics.install(self.cells.run)

    def enter(self, workspace: str | None) -> None:
        """Make it the working directory. Its modules come after the standard library, as in IPython."""
        if workspace is None:
            return
        packages = f"{workspace}/{PACKAGES}"
        if workspace != self.workspace:
            os.chdir(workspace)
            earlier, self._import_path, self.workspace = self._import_path, [workspace, packages], workspace
            others = [entry for entry in sys.path if entry not in earlier]
            at = next((at for at, entry in enumerate(others) if str(entry).endswith("-packages")), len(others))
            sys.path[:] = [*others[:at], *self._import_path, *others[at:]]
            inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(":") if entry not in ("", *earlier)]
            os.environ.update(PINFOLD_WORKSPACE=workspace, PYTHONPATH=":".join([*inherited, packages]))
        if os.path.isdir(packages):
            import site

            site.addsitedir(packages)

    def run(self, request: Run, inputs: Pickled) -> Parts:
        def work() -> tuple[object, str | None]:
            for entry in self._import_path:  # The application may have written a module there.
                sys.path_importer_cache.pop(entry, None)
            self.tools.offer(request.tools)
            self.streams.pass_on_at_once(request.is_watched)
            self.namespace.update(unpickle(inputs))
            try:
                value = self.cells.run(request.source)
            except SystemExit as leaving:
                if leaving.code not in (None, 0):
                    raise
                value = None  # As for a script, this is success. `unittest.main()` ends so.
            except TypeError as error:
                self.tools.explain(error)
                raise
            finally:
                figures.show_open()
            return _present(value)

        return self._answer(work)

    def attempt(self, work: Callable[[], object]) -> Parts:
        """The answer to a request other than a run, whose value is data."""
        return self._answer(lambda: (work(), None))

    def stop_threads(self, request: StopThreads, _: Pickled) -> Parts:
        earlier = self._earlier_threads
        return self.attempt(lambda: interrupts.stop_threads(earlier))

    def _answer(self, work: Callable[[], tuple[object, str | None]]) -> Parts:
        self._denials.clear()
        interrupts.listen()  # The last run may have changed the handler.
        self._earlier_threads = interrupts.other_threads()
        self.tools.begin()
        value = text = failure = None
        try:
            try:
                interrupts.are_wanted = True
                value, text = work()
            finally:
                interrupts.are_wanted = False
        except BaseException as error:
            interrupts.are_wanted = False
            value, text, failure = None, None, describe(error)
        self.tools.end()
        self.streams.repair()
        figures.forget_shown()
        denied: list[tuple[str, ...]] = [denial.to_data() for denial in list(self._denials)]
        try:
            return encode_result(Answer.RESULT, tuple(Outcome(value, text, failure, denied, *display.take())))
        except SandBoxProtocolError as error:  # Each part was within the limits, but not all together.
            return encode(Answer.RESULT, tuple(Outcome(None, None, describe(error), denied, [], True)))

    def _note(self, denial: Denial) -> None:
        if len(self._denials) < _MAX_DENIALS and not _is_library_loading():
            self._denials[denial] = None


def _is_library_loading() -> bool:
    """A library that probes the system as it loads copes with a denial. Listing those would only mislead."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (kind := callers.kind(frame)) != callers.PROGRAM:
        if kind == callers.LIBRARY and frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def _present(value: object) -> tuple[object, str | None]:
    """The last value as data and as text. If the caller would refuse it, which costs the state, its text is both."""
    if type(value) in _ATOMS and sys.getsizeof(value) < _CHECKED_SIZE:
        return value, None
    size = None
    with contextlib.suppress(Unsendable, SandBoxProtocolError):
        parts = encode(Answer.RESULT, (value,))
        if (length := sum(map(len, parts))) < _CHECKED_SIZE:
            message = bytearray().join(parts)
            decode(memoryview(message)[HEADER.size :], read_header(message[: HEADER.size])[1])
        size = length
    if size is not None and (type(value) in _ATOMS or (type(value) in _PLAIN and size >= _CHECKED_SIZE)):
        return value, None  # Its repr would be large, and the caller can make it if anyone asks.
    text = display.text_of(value)
    display.show_if_rich(value, text)
    return text if size is None else value, text
