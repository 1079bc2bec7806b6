"""Lays out a template's memory so that a fork has to copy few of its pages.

Python writes a reference count into each object that it uses, and the kernel then copies that object's whole page for
the fork. So the objects that every sandbox uses should lie close together, and a fork's new objects should go to pages
of their own. Both need a heap without holes, because Python puts a new object into any free block of the right size.
Nothing here changes what a sandbox may do.
"""

import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# In the order in which they are loaded. Within each group, what nearly every sandbox runs comes first.
_FOR_SUPERVISORS = """_os.linux.notify _os.supervisor.dispatch _os.supervisor.limits.enforcement
    _os.providers.outer_filter _policy.decisions.network _os.supervisor.judge _os.supervisor.files.opening
    _os.filter _os.launcher.for_application _os.launcher.preparation _os.target _facts.local_modules
    _os.supervisor.files.directory_ops _os.supervisor.files.metadata _os.supervisor.processes
    _os.supervisor.network.socket_calls""".split()
_LIBRARIES = "ast contextlib datetime grp importlib.machinery mmap msgspec pickle pwd traceback weakref".split()
_FOR_PROGRAMS = """_policy.language.call_table _python.traps _python.accounts _python.network.socket_module
    _workers.guest.forked _workers.guest.interpreter.service _workers.guest.calls _workers.wire.values.kinds
    _python.calls.guard _python.files.guard _python.network.guard _python.imports.statements
    _python.imports.refusals""".split()

_BYTES_FOR_EACH_SIZE, _BYTES_OVERHEAD = 30_000, sys.getsizeof(b"")
_POOL_SIZE = 16384  # Python keeps blocks of up to 512 bytes in pools, with one size in each. Larger ones are malloc's.
_SIZES = (8192, 4096, 2048, 1024, 768, 640, 528, *range(512, 40, -16))
_filling: list[object] = []


def load_pinfold() -> "ModuleType":
    """Loads once what supervisors and workers would load late. Returns the module whose `run` starts a program."""
    for name in _FOR_SUPERVISORS:
        __import__(f"pinfold.{name}")
    for name in _LIBRARIES:
        __import__(name)
    _fill_holes()
    for name in _FOR_PROGRAMS:
        __import__(f"pinfold.{name}")
    return sys.modules["pinfold._workers.guest.forked"]


def settle() -> None:
    """The last step before the first fork."""
    # CPython's cache of attributes holds names from all over the heap. A fork would copy a page to evict one.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    _fill_holes()
    gc.freeze()  # A collection in a fork would otherwise copy every page.


def _fill_holes() -> None:
    gc.collect()
    for size in _SIZES:
        blocks = [bytes(size - _BYTES_OVERHEAD) for _ in range(_BYTES_FOR_EACH_SIZE // size)]
        # A pool that is partly full would cost two pages: the one with its header, and the one with its next block.
        last_pool = id(blocks[-1]) // _POOL_SIZE
        _filling.append([block for block in blocks if size > 512 or id(block) // _POOL_SIZE != last_pool])
    _filling.append([*range(1000, 4000), *(object() for _ in range(2000))])  # The two sizes below that of any bytes.
