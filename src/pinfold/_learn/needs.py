"""Turns what a run did into the rules that a policy still lacks for it.

For each access of the run, the decisions are asked whether the next run would be refused it, under the policy as it
has grown so far. So no rule is written that another rule, or something that is always granted, makes needless.
"""

import os

from pinfold._errors import printable
from pinfold._facts import programs
from pinfold._facts.file_grants import Program, file_rules
from pinfold._facts.links import home, resolve
from pinfold._facts.local_modules import SUFFIXES
from pinfold._learn import hidden, network_needs, variable_needs
from pinfold._learn.next_run import refusal
from pinfold._learn.observations import Observations
from pinfold._learn.path_fields import PathFields
from pinfold._learn.paths import PathChooser, refused_reads
from pinfold._policy import Policy, Rule, portable_path, with_rules
from pinfold._policy.capabilities import CAPABILITIES, capabilities_of
from pinfold._policy.decisions import Rules
from pinfold._policy.decisions.file_operations import Execute
from pinfold._policy.decisions.files import Purpose, is_within
from pinfold._policy.language import call_table, keys
from pinfold._policy.language.eval_rules import EvalRules, profiles
from pinfold._policy.language.syntax import Mistake
from pinfold._policy.language.values import is_module_name

# The launcher sets these itself.
_OWN_VARIABLES = ("TMPDIR", "PINFOLD_SESSION", "RES_OPTIONS")
_PICKLE_HEADERS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MAX_NOTES = 5  # Of one kind.


class Needs:
    """`lines` holds each new rule, as a key and one item, with who needed it; `policy` grows along with it.

    `unmet` says what the run needed and no rule may grant. `hidden` says what `ignore=` kept from the run.
    """

    def __init__(
        self, seen: Observations, this_run: Rules, import_roots: list[str], policy: Policy, policy_file: str
    ) -> None:
        self.policy = policy
        self.lines: list[tuple[Rule, str]] = []
        self.unmet: list[str] = []
        self._seen = seen
        self._this_run = this_run
        self._policy_file = policy_file
        self._fields = PathFields(seen, policy.directory, policy_file)
        self._pending: list[Rule] = []
        self._run_directories = this_run.files.granted_as(Purpose.RUN_DIRECTORY)
        self._python_path = [resolve(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
        self._roots = import_roots
        # Each step sees what the earlier ones allow: an import grants sources, and a program grants its calls.
        for step in (
            *(self._imports, self._local_modules, self._programs, self._cached_pickles, self._calls, self._files),
            *(self._requests, self._sockets, self._lookups, self._provider, self._variables, self._eval),
        ):
            step()
            self._take_in_pending()
        self.hidden = _first_few(
            [
                f"{self._shown(path)} exists, but {rule} hid it from {who or 'the program'}"
                for path, rule, who in hidden.by_ignore_rules(seen, this_run)
            ]
        )

    def _parsed(self, key: str, field: str) -> Rule | None:
        """Through the parser, so that nothing is written that would not load, or would load as more than one rule."""
        try:
            (rule,) = keys.Line(key, field, "learned", self.policy.directory, self._policy_file, os.environ).rules()
        except (Mistake, ValueError):
            return None
        return rule

    def _add(self, key: str, field: str, who: str) -> None:
        if rule := self._parsed(key, field):
            self._pending.append(rule)
            self.lines.append((rule, who))
        else:
            self.unmet.append(printable(f"no rule can express {key}={field} ({who})"))

    def _take_in_pending(self) -> None:
        if self._pending:
            self.policy = with_rules(self.policy, (*self.policy.rules, *self._pending))
            self._pending = []

    def _next_run(self) -> Rules:
        files = self._this_run.files
        program = Program(sources=files.own_sources, import_roots=self._roots, like=files)
        return Rules(self.policy, file_rules(self.policy, program))

    def _is_in_run_directory(self, path: str) -> bool:
        return any(is_within(path, directory) for directory in self._run_directories)

    def _shown(self, path: str) -> str:
        return portable_path(path, self.policy.directory, home())

    def _imports(self) -> None:
        wanted: dict[str, str] = {}
        for module, access in self._seen.made("import").items():
            if is_module_name(module) and self.policy.deny_import(module):
                wanted.setdefault(module.partition(".")[0], access.who)
        for module, who in sorted(wanted.items()):
            self._add("python-import", module, who)

    def _local_modules(self) -> None:
        """Those that a library imported, as a server does with "app:app". A name grants less than a directory."""
        wanted: dict[str, str] = {}
        listed = self._seen.made("list")
        # What the program listed for itself is exposed anyway.
        searched = set(filter(self._seen.is_listed_for_imports, listed))
        for path, access in refused_reads(self._seen, self._next_run(), SUFFIXES).items():
            for root in self._roots if access.may_be_import else ():
                name = path.removeprefix(root + "/").partition("/")[0].partition(".")[0]
                if is_within(path, root) and os.path.dirname(path) in searched and name.isidentifier():
                    wanted.setdefault(name, access.who)
        for module, who in sorted(wanted.items()):
            if not self.policy.import_rule(module):
                self._add("python-import", module, who)

    def _programs(self) -> None:
        next_run = self._next_run()
        started = {path: access for path, access in self._seen.made("exec").items() if os.path.isfile(path)}
        refused = {path: access for path, access in started.items() if refusal(next_run, Execute(path))}
        # The first exec rule will take the system's programs away, so then all are named.
        if not (refused and self.policy.allows_system_programs):
            started = refused
        implied = {resolve(path) for program in started for path in programs.interpreters(program)}
        for path, access in sorted(started.items()):
            if path not in implied:
                name = programs.bare_name(path, access.kernel_details)
                self._add("exec", name or self._fields.field(path), access.who)

    def _calls(self) -> None:
        for name, access in sorted(self._seen.made("call").items()):
            denial = self.policy.deny_call(name) if call_table.canonical(name) == name else None
            if denial and not denial.rule:
                self._add("python-api", f"ALLOW:{name}", access.who)

    def _files(self) -> None:
        chooser = PathChooser(self._seen, self._this_run, self._next_run(), self._is_in_run_directory)
        readable, writable = chooser.choose()
        all_writable = [*writable, *(rule.value for rule in self.policy.rules_for("expose-rw"))]
        for key, paths in (("expose-ro", readable), ("expose-rw", writable)):
            for path, access in paths.items():
                self._add(key, self._fields.field(path, all_writable), access.who)
        for path, (verb, access) in chooser.unmet.items():
            self.unmet.append(f"{access.who or 'the program'} {verb} {self._shown(path)}, which is too wide to grant")

    def _cached_pickles(self) -> None:
        """A run that fills a cache does not read it. The next one will."""
        denials = [self.policy.deny_call(name) for name in ("pickle.load", "pickle.loads", "pickle.Unpickler")]
        if not any(denials) or any(denial and denial.rule for denial in denials):
            return
        for path, access in self._seen.made("write").items():
            if _is_cached_pickle(path, self.policy.directory) and not self._is_in_run_directory(path):
                self._add("python-api", "ALLOW:deserialization", f"{access.who}, to load its cache")
                return

    def _requests(self) -> None:
        for field in network_needs.for_requests(self._seen):
            self._add("http", field, "through the gateway")

    def _sockets(self) -> None:
        for field, who in network_needs.for_sockets(self._seen, self._next_run(), self.unmet):
            self._add("net", field, who)

    def _lookups(self) -> None:
        for field, who in network_needs.for_lookups(self._seen, self._next_run()):
            self._add("net", field, who)

    def _provider(self) -> None:
        """A mount namespace hides what the program only looked at. A rule for such a path would let it be read too."""
        # A provider that the command line names is the one that the user means to run with.
        chosen = self._this_run.policy.rule_for("os-sandbox")
        chosen = chosen if chosen and capabilities_of(self._this_run.policy).has_namespaces else None
        chosen = chosen or self.policy.rule_for("os-sandbox")
        if not self._seen.has_kernel or not CAPABILITIES[chosen.value if chosen else "auto"].has_namespaces:
            return
        shows_nearby = chosen is None or chosen.value == "auto"
        looks = [
            printable(f"{access.who.partition(', through ')[0]} looked at {self._shown(path)}")
            for path, access in hidden.by_mount_namespace(self._seen, self._next_run(), shows_nearby=shows_nearby)
            if not any(is_within(path, own) or is_within(own, path) for own in self._run_directories)
        ]
        if chosen:
            self.unmet += _first_few([f"{look}, which may seem missing under {chosen.text}" for look in looks])
        elif looks:
            self._add("os-sandbox", "landlock", looks[0])

    def _variables(self) -> None:
        wanted = dict(reversed(list(variable_needs.read_by_name(self._seen))))
        for name, program, looks_secret in variable_needs.named_in_programs(self._seen):
            if not looks_secret:
                wanted.setdefault(name, printable(f"{program} mentions it"))
            elif name not in wanted and (denial := self.policy.deny_env(name)) and denial.suggestion:
                self.unmet.append(f"{program} may read {name}, which looks secret; if it must, add {denial.suggestion}")
        # Native code reads HOME unseen; without it the next run would look in a private home.
        for rule, who in self.lines:
            if rule.key.startswith("expose-") and rule.text.partition("=")[2].lstrip('"').startswith("~/"):
                wanted.setdefault("HOME", who)
        if any(is_within(path, root) for root in self._python_path for path in self._seen.made("read")):
            wanted.setdefault("PYTHONPATH", "the import system")
        for name, who in sorted(wanted.items()):
            denial = self.policy.deny_env(name)
            if name in os.environ and name not in _OWN_VARIABLES and denial and denial.suggestion:
                self._add("env", denial.suggestion.removeprefix("env="), who)

    def _eval(self) -> None:
        wanted: dict[object, tuple[Rule, str]] = {}
        for line, access in self._seen.made("eval").items():
            key, _, field = line.partition("=")
            rule = self._parsed(key, field)
            if rule and rule.key.startswith("eval-") and "*" not in rule.value and "$" not in field:
                rival = wanted.get(keys.slot(rule))
                if rival is None or (rule.number or 0) > (rival[0].number or 0) or rule.value == "caller":
                    wanted[keys.slot(rule)] = rule, access.who
        settings = {keys.slot(rule): rule for rule in self.policy.rules}
        with_keys = profiles(self.policy)
        with_keys |= {rule.profile for rule, _ in wanted.values() if rule.key != "eval-namespace"}
        for rule, who in wanted.values():
            present = EvalRules(self.policy, rule.profile)
            if rule.number is not None:
                is_needed = rule.number > present.limits[rule.key]
            elif rule.key in present.allowed:
                is_needed = keys.slot(rule) not in settings and not present.allows(rule.key, rule.value)
            elif rule.value == "caller":  # A bare `eval` read its caller's variables.
                is_needed = rule.key == "eval-namespace" and present.namespace != "caller"
            else:  # Sent only so that the profile has some key.
                is_needed = rule.text.endswith("=adaptive") and rule.profile not in with_keys
            if is_needed and (written := settings.get(keys.slot(rule))):
                self.unmet.append(f"the run needed {rule.text}, but {written.origin} sets {written.text}")
            elif is_needed:
                self._pending.append(rule)
                self.lines.append((rule, who))


def _is_cached_pickle(path: str, project: str) -> bool:
    own_part = path.removeprefix(project + "/")
    if not ("cache" in own_part.lower() or "/." in "/" + os.path.dirname(own_part)) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(2) in _PICKLE_HEADERS
    except OSError:
        return False


def _first_few(notes: list[str]) -> list[str]:
    rest = len(notes) - _MAX_NOTES
    return notes[:_MAX_NOTES] + [f"{rest} more path{'s' * (rest > 1)} like that"] * (rest > 0)
