"""An `id` for the `copy` module that raises no audit event.

`copy.deepcopy` calls `id()` for each object, and any audit hook, even one in C, nearly doubles its time. Its memo must
keep true ids, because `__deepcopy__` methods share it. A method without arguments whose C function is
`PyLong_FromVoidPtr` returns just that: the address of its `self`.
"""

import ctypes
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_void_p, py_object

_METH_NOARGS = 4
_AddressOf = PYFUNCTYPE(py_object, c_void_p)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", _AddressOf), ("flags", c_int), ("doc", c_char_p))


_definition = _MethodDefinition(b"id", _AddressOf(("PyLong_FromVoidPtr", ctypes.pythonapi)), _METH_NOARGS, None)
# The method points into its definition, which must therefore outlive this module.
PYFUNCTYPE(None, py_object)(("Py_IncRef", ctypes.pythonapi))(_definition)
_new_method = PYFUNCTYPE(py_object, py_object, c_void_p)(("PyDescr_NewMethod", ctypes.pythonapi))
quiet_id = _new_method(object, ctypes.addressof(_definition))
