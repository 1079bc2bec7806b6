"""What `isolate=` rules need of this host: whether their modules exist, and which paths must stay what they are.

A package's sandbox starts while the program runs, and its paths are resolved only then. So in each sandbox of a run,
the others' policy files are read-only, and no link may come to stand on the way to a path that another one is granted.
"""

import os
import sys

from pinfold._facts.local_modules import SUFFIXES
from pinfold._facts.programs import listing
from pinfold._policy.decisions.files import Purpose
from pinfold._policy.isolation import packages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from pinfold._facts.grant_list import GrantList
    from pinfold._policy import Policy, Rule
    from pinfold._policy.decisions.files import FileRules


def keep_apart(found: "GrantList", family: "Policy", import_roots: "Sequence[str]", may_widen: bool) -> None:
    """`family` is the policy of the program that the user started. With `may_widen`, any path may become writable."""
    import _imp

    isolated = list(packages(family))
    for policy in (family, *(inner for _, inner in isolated)):
        for path in policy.sources:
            found.protect(path, "a policy file")
        for rule in (*policy.rules_for("expose-ro"), *policy.rules_for("expose-rw"), *policy.rules_for("exec")):
            if "/" in rule.value:
                found.pinned.append(found.resolve(rule.value))
                found.writable_by_others.update(found.pinned[-1:] if rule.key == "expose-rw" else ())
    for rule, inner in isolated:
        for root in found.outside_installation([*import_roots, *_python_path(inner)]):
            for module in rule.parsed[0] if may_widen or found.is_writable(root) else ():
                directory, _, name = f"{root}/{module.replace('.', '/')}".rpartition("/")
                names = [name + suffix for suffix in ("", ".py", ".pyc", *_imp.extension_suffixes())]
                for each in (*names, f"__pycache__/{name}.{sys.implementation.cache_tag}.pyc"):
                    found.protect(f"{directory}/{each}", "the place of an isolated module")


def absent_modules(policy: "Policy", files: "FileRules", import_roots: "Sequence[str]") -> "Iterator[tuple[Rule, str]]":
    """Each rule that would isolate nothing, with the reason. `files` are those of the run, so they show its Pythons."""
    installed = files.granted_as(Purpose.INSTALLED_PACKAGES)
    local = [grant.path for grant in files.grants if grant.access == "list"]  # Editable installs are among them.
    for rule, inner in packages(policy):
        for module in rule.parsed[0]:
            if not any(_is_below(root, module) for root in (*installed, *local, *import_roots, *_python_path(inner))):
                yield rule, f"no module '{module}' is installed or lies beside the program{_hint(module, installed)}"


def _python_path(policy: "Policy") -> list[str]:
    return [entry for entry in policy.environment(os.environ).get("PYTHONPATH", "").split(":") if entry]


def _is_below(root: str, module: str) -> bool:
    directory, _, name = f"{root}/{module.replace('.', '/')}".rpartition("/")
    entries = listing(directory)
    if name in entries and _holds_code(f"{directory}/{name}"):
        return True
    return any(entry.startswith(name + ".") and entry.endswith(SUFFIXES) for entry in entries)


def _holds_code(directory: str) -> bool:
    """A directory of data that is named like the distribution must not pass for the package."""
    return any(name.endswith(SUFFIXES) for _, _, names in os.walk(directory) for name in names)


def _hint(module: str, installed: list[str]) -> str:
    from importlib import metadata

    from pinfold._policy.language.syntax import suggest

    for distribution in metadata.distributions(name=module, path=installed):
        tops = {path.parts[0].partition(".")[0] for path in distribution.files or () if path.name.endswith(SUFFIXES)}
        if names := sorted(top for top in tops if top.isidentifier() and not top.startswith("_")):
            return f"; that is the name of a distribution, so write the name that is imported: {', '.join(names)}"
    names = [entry.partition(".")[0] for root in installed for entry in listing(root)]
    guess = suggest(module, [name for name in names if name.isidentifier() and name != module])
    return guess or "; if it lies elsewhere, give its directory in the package's policy, with env=PYTHONPATH=DIRECTORY"
