"""Makes the job of an isolated package from its rule. Of the program's request, only two names are looked at."""

import os
import sys

from pinfold._errors import SandBoxError
from pinfold._facts.links import resolve
from pinfold._facts.packages import absent_modules
from pinfold._facts.python_installation import this_python
from pinfold._os.job import Job, Package, PreparedJob, say
from pinfold._os.target import PythonTarget
from pinfold._os.target_command import CommandTarget
from pinfold._policy import DEFAULT_FILE, Policy, Rule
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.isolation import packages, sandbox_policy
from pinfold._session import LENT_PACKAGES, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from pinfold._facts.file_grants import Program
    from pinfold._os.target import Target
    from pinfold._policy.decisions.files import FileRules

OUTPUT = (4, 5)  # The package's standard output and error. It puts them in place before it imports anything.
_GUEST = "pinfold._workers.guest.isolate.main"


def prepare(job: Job, program: "Program", files: "FileRules", directory: str, records: list[str]) -> tuple[object, ...]:
    """In the launcher of a program that isolates packages, or of such a package. Returns what a keeper needs."""
    if program.add_target:
        _lend_cloudpickle(directory)
    if not job.policy.rules_for("isolate"):
        return ()
    roots = [os.path.abspath(root) for root in program.import_roots] or [job.policy.directory]
    if job.package:
        return job.target.python, roots, job.package.family.to_data(), records
    if absent := [f"{rule.origin}: '{rule.text}': {why}" for rule, why in absent_modules(job.policy, files, roots)]:
        raise SandBoxError("\n".join(absent))
    for rule, inner in packages(job.policy):
        if not capabilities_of(inner).has_kernel:
            say(f"warning: under os-sandbox={inner.provider}, the kernel does not confine the isolated {rule.value}")
        if job.learn_file and (inner.locked or not rule.parsed[1]):
            why = "its policy is locked" if inner.locked else f"'{rule.text}' names no policy file"
            say(f"nothing is learned for {rule.value}, and it stays confined, as {why}")
    beside = [f"{home}/{DEFAULT_FILE}" for home in program.homes]
    return job.target.python, roots, job.policy.to_data(), [*records, *beside]


def _lend_cloudpickle(directory: str) -> None:
    """Another interpreter may lack it, and cannot read our own packages."""
    found = (f"{root}/cloudpickle" for root in (*this_python().site_packages, *sys.path))
    if source := next(filter(os.path.isdir, found), None):
        import shutil

        shutil.copytree(source, f"{directory}{LENT_PACKAGES}/cloudpickle")


class PackageJobs:
    def __init__(self, job: PreparedJob) -> None:
        self._job = job
        self._policy, self._files = unpack(job.rules)
        self._python, self._roots, family, self._protected = job.for_keeper
        self._family = Policy.from_data(family)

    def make(self, modules: str, python: str) -> Job:
        rule = next((rule for rule in self._policy.rules_for("isolate") if rule.value == modules), None)
        if rule is None:
            raise SandBoxError(f"no isolate rule names {modules[:100]!r}")
        policy = sandbox_policy(self._policy, rule)
        learn_file = policy.learn_file or (rule.parsed[1] if self._job.learn_file and not policy.locked else None)
        return Job(
            policy,
            self._target(rule, python),
            audit_log=self._job.audit_log,
            learn_file=learn_file or None,
            descriptors=OUTPUT,
            package=Package(rule.value, self._family, self._protected),
        )

    def _target(self, rule: Rule, python: str) -> "Target":
        """The package needs the program's interpreter, and a program may have started another Python."""
        arguments = ["-P", "-m", _GUEST, rule.value, *self._roots]
        if python not in (self._python, sys.executable):
            python = self._allowed_python(python)
        elif python != self._python and self._files.deny_exec(resolve(python)):
            raise SandBoxError(f"the program may not start {python!r}, so no package can be isolated under it")
        if python == sys.executable:
            return PythonTarget(this_python(), arguments, import_roots=self._roots)
        return _OtherPython(python, arguments, self._roots)

    def _allowed_python(self, python: str) -> str:
        """One that the program may start and read already, and cannot have made or changed."""
        from pinfold._facts.targets.python import installation

        directory, name = os.path.split(python)
        path, files = f"{resolve(directory or '/')}/{name}", self._files
        if files.deny_write(path) and not files.deny_exec(resolve(path)) and (found := installation(path)):
            granted = {grant.path for grant in files.grants if grant.rule is None}
            marks = [found.standard_library, *([found.environment + "/pyvenv.cfg"] if found.environment else [])]
            if all(resolve(mark) in granted and files.deny_write(resolve(mark)) for mark in marks):
                return path
        raise SandBoxError(
            f"no package can be isolated under {python[:300]!r}: an exec rule must name that interpreter, and the "
            "program must not be able to change it; or start it with `pinfold run --python`"
        )


class _OtherPython(CommandTarget):
    def __init__(self, python: str, arguments: list[str], import_roots: list[str]) -> None:
        super().__init__([python, *arguments])
        self._import_roots = import_roots

    def needs(self, variables: "Mapping[str, str]") -> "Program":
        program = super().needs(variables)
        program.import_roots = [*program.import_roots[1:], *self._import_roots]  # The first is the working directory.
        return program
