"""How values leave a sandbox: as data, never as code.

A message is a header, a body and blobs. The body is flat MessagePack, a list of steps and a list of atoms, so the
parser never recurses and the steps say how to nest the atoms. Blobs hold the contents of bytes and arrays.

The decoder builds only the types that this package lists, and its time and memory are bounded by `format`'s limits.
"""
