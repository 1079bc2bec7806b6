"""Watches a learning run, and at its end adds the rules that it needed to a policy file."""

import os
import sys
from collections.abc import Sequence

from pinfold._errors import ConfigSyntaxError, SandBoxError, printable
from pinfold._events import Event
from pinfold._facts.links import resolve
from pinfold._learn.needs import Needs
from pinfold._learn.observations import Observations
from pinfold._learn.policy_file import current_policy, editing
from pinfold._learn.render import render
from pinfold._policy import Policy, with_rules
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions import Rules
from pinfold._policy.decisions.files import FileRules
from pinfold._policy.isolation import implied_imports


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
            raise SandBoxError(f"cannot learn into {self._shown!r}: its directory does not exist")
        if exists and not os.path.isfile(self._path):
            raise SandBoxError(f"cannot learn into {self._shown!r}: it is not a regular file")
        if not os.access(directory, os.R_OK | os.W_OK) or (exists and not os.access(self._path, os.W_OK)):
            raise SandBoxError(f"cannot learn into {self._shown!r}: it or its directory is not writable")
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
        elif os.path.exists(self._path):
            _say(f"'{self._shown}' needs no new rule")
        else:
            _say(f"the run failed or was interrupted before it needed a rule, so '{self._shown}' was not made")
        for need in needs.unmet:
            _say(f"not granted: {need}")
        for note in needs.hidden:
            _say(f"hidden: {note}")
        if not complete and os.path.exists(self._path):
            cause = "made too many different accesses" if self._seen.overflowed else "failed or was interrupted"
            _say(f"the run {cause}, so the policy may be incomplete")

    def _needs(self, policy: Policy) -> Needs:
        policy = with_rules(policy, (*policy.rules, *implied_imports(self._this_run.policy)))
        return Needs(self._seen, self._this_run, self._import_roots, policy, self._name)

    def _current_policy(self) -> Policy:
        """The file alone, as it is now: it has to be enough for the next run, and other runs may have added to it."""
        return current_policy(self._name, self._empty.directory)

    def _update(self, complete: bool) -> tuple[Needs, list[str]]:
        with editing(self._path) as file:
            needs = self._needs(self._current_policy())
            lines = render(needs, file.text, complete)
            # A new file takes the place of the built-in policy, which a run that showed nothing must not bring about.
            if lines or (complete and not file.exists):
                file.append(lines or ["# Whatever no rule in this file allows is refused."])
            return needs, lines


def _searched_unwatched(policy: Policy, import_roots: list[str]) -> set[str]:
    """`site` searches these before the Python layer starts. The script's directory joins `sys.path` only afterwards."""
    roots = [*sys.path[0 if sys.flags.safe_path else 1 :], *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
    return {resolve(root or ".") for root in (*roots, *(() if policy.python_layer else import_roots))}


def _say(message: str) -> None:
    print(printable(f"pinfold: {message}"), file=sys.stderr)
