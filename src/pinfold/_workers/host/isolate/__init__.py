"""The application's half of `isolate`. `wire/isolate.py` says how it works.

package           the sandbox of one package, and one exchange with it
importing         the stand-ins that `import` gives under an `isolate=` rule
kept_sandbox      the sandbox that such a rule gets from the keeper
handles           what stands for the package's objects
values            what stands for those that are also text, a number or a tuple
exceptions        what stands for its exception classes
attribute_copies  notices a change to the copy of an attribute, which the package would never see
lending           the application's callbacks, files and buffers, for one call
warning           the warning for each of these differences from a plain import
"""

from pinfold._workers.host.isolate.package import isolate

__all__ = ["isolate"]
