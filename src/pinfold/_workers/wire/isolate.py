"""What only `isolate` sends.

The application works on a package's objects with `Operate` requests. Data crosses by value in both directions. Any
other object stays where it is, and a reference crosses in its place:

- from the package, as a `Record` whose name is `OBJECT` or `EXCEPTION_CLASS`;
- from the application, as one of the `...Of` types below. The worker loads each as the thing that it stands for.

The worker counts how often it has sent each object, and the application returns those counts when it drops its handle.
So an object that is sent again while its release is on the way stays alive.

The answer to an `Operate` is a `RESULT` that holds (value, failure, buffers, changed). A failure is (description,
class, object, number of the callback that raised it). Each of the buffers is (new content or None, position). `changed`
names the classes of the arguments that went in as copies, and that the package has changed.
"""

import functools
from typing import Any, NamedTuple

from pinfold._workers.wire.protocol import Levels

# Its content is (number, type's name, type's methods as bits, hash, plain value, is_lasting). With a plain value, the
# methods are a list instead: the names of those that the type overrides.
OBJECT = "object"
EXCEPTION_CLASS = "exception class"  # Its content is (module, qualified name, the same for each base).

_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
# The special methods that a handle has if its object's type does. Left out is whatever would let a package choose a
# path or an address for the application to use, such as `__fspath__` and `__array_interface__`.
SPECIAL_METHODS = [
    f"__{name}__"
    for name in (
        *"call len bool getitem setitem delitem contains iter next reversed enter exit eq ne lt le gt ge".split(),
        *"str bytes format int float index round abs neg pos invert instancecheck subclasscheck array".split(),
        *(prefix + operator for operator in _OPERATORS for prefix in ("", "r", "i")),
    )
]
IMPORT = "import"  # As the method of an `Operate` whose target is a module's path. It gives the module.
FILE_METHODS = ("read", "readline", "write", "seek", "tell", "flush")
FILE_PIECE = 2**22  # The most that the application reads at once for a package.


@functools.cache
def overridable(base: type) -> frozenset[str]:
    """The names whose override in a subclass changes what its instances do, where the base type's would not fail."""
    operators = {f"__{prefix}{operator}__" for operator in _OPERATORS for prefix in ("r", "i")}
    own = {name for name in dir(base) if name in SPECIAL_METHODS or not name.startswith("_")}
    return frozenset({*own, *operators, "__bool__"})


class Operate(NamedTuple):
    """Apply a special method. The pickle is (args, kwargs)."""

    method: str
    target: tuple[Any, ...]  # The fields of an `ObjectOf` or of a `PathOf`.
    released: list[tuple[int, int]]  # An object's number, and how many of its references have been dropped.
    levels: Levels


class Import(NamedTuple):
    """The first request to each worker."""

    package: str  # The isolated modules, separated by commas.
    modules: list[str]  # What the workers before this one have imported.
    levels: Levels


class ObjectOf(NamedTuple):
    number: int


class PathOf(NamedTuple):
    """A module, class or function, by a way to it that any worker can follow."""

    module: str
    attributes: tuple[str, ...]


class FunctionOf(NamedTuple):
    """A function of the application. Like a file, it is offered under a name until the request has its answer."""

    name: str


class FileOf(NamedTuple):
    """Its methods are offered as "NAME.read" and so on."""

    name: str
    is_text: bool
    abilities: tuple[bool, bool, bool]  # Whether it is readable, writable and seekable.
    attributes: dict[str, str]


class BufferOf(NamedTuple):
    """A `BytesIO` or `StringIO`. It goes in as a copy, which a package may go on reading, as a PDF reader does."""

    content: bytes | str
    position: int
    newline: str | None
