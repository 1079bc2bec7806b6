"""Where one Python keeps its files."""

import os
import site
import sys

from pinfold._facts import system_paths
from pinfold._policy.decisions.files import Purpose


class PythonInstallation:
    def __init__(
        self,
        *,
        executable: str,
        standard_library: str,
        prefixes: list[str],
        site_packages: list[str],
        user_base: str | None,
        variables: dict[str, str],
    ) -> None:
        self.executable = executable
        self.standard_library = standard_library
        self.prefixes = prefixes  # That of the virtual environment first, if it is one.
        self.site_packages = site_packages
        self.user_base = user_base  # None if the user's own packages are switched off.
        self.variables = variables  # The environment variables that it needs in order to find all this.

    def parts(self) -> list[tuple[str, str]]:
        """Each path that it reads for itself, with its purpose. Some may not exist."""
        found = [(self.executable, Purpose.INTERPRETER), (self.standard_library, Purpose.STANDARD_LIBRARY)]
        for prefix in self.prefixes:
            is_own = os.access(prefix + "/pyvenv.cfg", os.F_OK) or os.access(prefix + "/conda-meta", os.F_OK)
            names = system_paths.BELOW_PREFIX + (system_paths.BELOW_OWN_PREFIX if is_own else ())
            found += [(f"{prefix}/{name}", Purpose.INTERPRETER) for name in names]
        return found + [(directory, Purpose.INSTALLED_PACKAGES) for directory in self.site_packages]


def this_python() -> PythonInstallation:
    user_packages = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    variables = {}
    if user_packages and user_packages[0] in sys.path:  # HOME is about to change.
        variables["PYTHONUSERBASE"] = site.getuserbase()
    if "PYTHONHOME" in os.environ and not sys.flags.ignore_environment:
        variables["PYTHONHOME"] = os.environ["PYTHONHOME"]
    return PythonInstallation(
        executable=sys.executable,
        standard_library=os.path.dirname(os.__file__),
        prefixes=list(dict.fromkeys((sys.prefix, sys.base_prefix, sys.base_exec_prefix))),
        site_packages=[*site.getsitepackages(), *user_packages],
        user_base=site.getuserbase() if user_packages else None,
        variables=variables,
    )
