"""Watches a learning run, and at its end adds the rules that it needed to a policy file."""

import fcntl
import os
import stat
import sys
from collections.abc import Sequence

from pinfold._errors import ConfigSyntaxError, SandBoxError, printable
from pinfold._events import Event
from pinfold._facts.links import resolve
from pinfold._facts.policy_files import parser_in
from pinfold._learn.needs import Needs
from pinfold._learn.observations import Observations
from pinfold._learn.render import render
from pinfold._policy import Policy
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions import Rules
from pinfold._policy.decisions.files import FileRules
from pinfold._policy.language.parser import MAX_SIZE, encoding_of


class Learner:
    def __init__(self, path: str, policy: Policy, files: FileRules, import_roots: Sequence[str] | None = None) -> None:
        """`import_roots` are the directories in which a `python-import` rule finds local modules."""
        self._import_roots = (
            [policy.directory] if import_roots is None else [resolve(root or ".") for root in import_roots]
        )
        self._name = os.path.join(policy.directory, path)
        self._path = os.path.realpath(self._name)
        self._shown = self._name.removeprefix(policy.directory + "/")
        self._this_run = Rules(policy, files)
        self._empty = Policy(rules=(), directory=policy.directory)
        self._seen = Observations(capabilities_of(policy).has_kernel, _searched_unwatched(policy, self._import_roots))
        directory = os.path.dirname(self._path)
        exists = os.path.exists(self._path)
        if not os.path.isdir(directory):
            raise SandBoxError(f"cannot learn into {self._shown!r}: its folder does not exist")
        if exists and not os.path.isfile(self._path):
            raise SandBoxError(f"cannot learn into {self._shown!r}: it is not a regular file")
        if not os.access(directory, os.R_OK | os.W_OK) or (exists and not os.access(self._path, os.W_OK)):
            raise SandBoxError(f"cannot learn into {self._shown!r}: it or its folder is not writable")
        self._current_policy()
        _say(f"learning into '{self._shown}': everything is allowed except what DENY, ignore and unenv rules forbid")

    def observe(self, event: Event) -> None:
        self._seen.add(event)

    def close(self, complete: bool) -> None:
        complete = complete and not self._seen.overflowed
        try:
            needs, added = self._update(complete)
        except (OSError, ConfigSyntaxError) as error:
            # The run may have been long, so what it showed is not thrown away.
            lines = render(self._needs(self._empty), "", complete)
            _say(f"cannot update '{self._shown}': {getattr(error, 'strerror', error)}; the run needed these rules:")
            print(*lines, sep="\n", file=sys.stderr)
            raise SandBoxError(f"nothing was added to {self._shown!r}") from None
        rules = [line for line in added if line and not line.startswith("#")]
        risky = sum("RISKY: " in line.rpartition("    # ")[2] for line in rules)
        if rules:
            _say(
                f"added {len(rules)} rule{'s' * (len(rules) > 1)} to '{self._shown}'"
                + f", {risky} marked RISKY" * bool(risky)
            )
        else:
            _say(f"'{self._shown}' needs no new rule")
        for need in needs.unmet:
            _say(f"not granted: {need}")
        for note in needs.hidden:
            _say(f"hidden: {note}")
        if not complete:
            cause = "made too many different accesses" if self._seen.overflowed else "failed or was interrupted"
            _say(f"the run {cause}, so the policy may be incomplete")

    def _needs(self, policy: Policy) -> Needs:
        return Needs(self._seen, self._this_run, self._import_roots, policy, self._name)

    def _current_policy(self) -> Policy:
        """The file alone, as it is now: it has to be enough for the next run, and other runs may have added to it."""
        parser = parser_in(self._empty.directory)
        parser.add_file(self._name, missing_ok=True)
        policy = Policy.from_data(parser.finish())
        policy.for_learning()  # Refuses a locked policy.
        return policy

    def _update(self, complete: bool) -> tuple[Needs, list[str]]:
        # The file is replaced, so the lock is on its directory, which stays.
        directory = os.open(os.path.dirname(self._path), os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            needs = self._needs(self._current_policy())
            try:
                with open(self._path, "rb") as file:
                    content, status = file.read(), os.fstat(file.fileno())
            except FileNotFoundError:
                content, status = b"", None
            encoding = encoding_of(content)
            text = content.decode(encoding)
            lines = render(needs, text, complete)
            if lines or status is None:
                newline = "\r\n" if "\r\n" in text else "\n"
                unfinished = newline if text and not text.endswith(("\n", "\r")) else ""
                addition = unfinished + newline.join([*(lines or ["# The run needed no rule."]), ""])
                self._replace(content + addition.encode(encoding), status)
            return needs, lines
        finally:
            os.close(directory)

    def _replace(self, content: bytes, status: os.stat_result | None) -> None:
        if len(content) > MAX_SIZE:
            raise ConfigSyntaxError("it would be larger than 1 MB")
        draft = os.path.join(os.path.dirname(self._path), f".pinfold-draft-{os.urandom(8).hex()}")
        file = open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if status else 0o666), "wb")
        try:
            with file:
                file.write(content)
                file.flush()
                if status:
                    os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
                    if os.geteuid() == 0:
                        _keep_owner(file.fileno(), status)
                os.fsync(file.fileno())
            os.replace(draft, self._path)
        except BaseException:
            os.unlink(draft)
            raise


def _searched_unwatched(policy: Policy, import_roots: list[str]) -> set[str]:
    """`site` searches these before the Python layer starts. The script's directory joins `sys.path` only afterwards."""
    roots = [*sys.path[0 if sys.flags.safe_path else 1 :], *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
    return {resolve(root or ".") for root in (*roots, *(() if policy.python_layer else import_roots))}


def _keep_owner(descriptor: int, status: os.stat_result) -> None:
    try:
        os.fchown(descriptor, status.st_uid, status.st_gid)
    except OSError:  # Root without capabilities.
        pass


def _say(message: str) -> None:
    print(printable(f"pinfold: {message}"), file=sys.stderr)
