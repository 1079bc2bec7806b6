"""Turns what a run did into the rules that a policy still lacks for it."""

import os
import re
import sys

from pinfold._errors import printable
from pinfold._facts import programs
from pinfold._facts.file_grants import Program, file_rules
from pinfold._facts.links import home, resolve
from pinfold._facts.local_modules import SUFFIXES
from pinfold._learn.observations import Access, Observations
from pinfold._learn.paths import PathChooser, files_read
from pinfold._policy import Policy, Rule, addresses, portable_path, quote
from pinfold._policy.addresses import normal_name
from pinfold._policy.capabilities import capabilities_of
from pinfold._policy.decisions.files import FileRules, is_within, lineage
from pinfold._policy.language import call_table, keys
from pinfold._policy.language.eval_rules import EvalRules, profiles
from pinfold._policy.language.syntax import Mistake
from pinfold._policy.rule import is_variable_name

# The launcher sets these itself.
_OWN_VARIABLES = ("TMPDIR", "PINFOLD_SESSION", "RES_OPTIONS")
_FIRST_CLIENT_PORT = 32768  # From here up, kernels choose the ports that a UDP server answers to.
_ENDPOINT = re.compile(r"(tcp|udp)\|([^|]+)\|([0-9]{1,5})")


class Needs:
    """`lines` holds each new rule, as a key and one item, with who needed it; `policy` grows along with it."""

    def __init__(self, seen: Observations, policy: Policy, run_files: FileRules) -> None:
        self.policy = policy
        self.lines: list[tuple[Rule, str]] = []
        self.unmet: list[str] = []
        self._seen = seen
        self._pending: list[Rule] = []
        self._own_folders = [grant.path for grant in run_files.grants if grant.purpose == "Pinfold's run folder"]
        scripts = [grant.path for grant in run_files.grants if grant.purpose == "the program"]
        self._sources = scripts + [
            grant.path
            for grant in run_files.grants
            if grant.purpose == "sources of allowed modules" and grant.access == "read"
        ]
        self._python_path = [resolve(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
        self._roots = [*(map(os.path.dirname, scripts) if scripts else [policy.directory]), *self._python_path]
        # Each step sees what the earlier ones allow: an import grants sources, and a program grants its calls.
        for step in (self._imports, self._local_modules, self._programs, self._calls, self._files, self._network):
            step()
            self._settle()
        self._provider()
        self._variables()
        self._eval()
        self._settle()

    def _add(self, key: str, field: str, who: str) -> None:
        """Through the parser, so that nothing is written that would not load, or would load as more than one rule."""
        try:
            (rule,) = keys.Line(key, field, "learned", self.policy.directory, "", os.environ).rules()
        except (Mistake, ValueError):
            self.unmet.append(printable(f"no rule can express {key}={field} ({who})"))
            return
        self._pending.append(rule)
        self.lines.append((rule, who))

    def _settle(self) -> None:
        if self._pending:
            rules = (*self.policy.rules, *self._pending)
            self.policy = Policy(rules=rules, directory=self.policy.directory, sources=self.policy.sources)
            self._pending = []

    def _placed(self) -> FileRules:
        return file_rules(self.policy, Program(sources=self._sources, import_roots=self._roots))

    def _is_runs_own(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self._own_folders)

    def _imports(self) -> None:
        wanted: dict[str, str] = {}
        for module, access in self._seen.made("import").items():
            if keys.is_module_name(module) and self.policy.deny_import(module):
                wanted.setdefault(module.partition(".")[0], access.who)
        for module, who in sorted(wanted.items()):
            self._add("python-import", module, who)

    def _local_modules(self) -> None:
        """Those that a library imported, as a server does with "app:app". Naming them is narrower than their folder."""
        wanted: dict[str, str] = {}
        listed = self._seen.made("list")
        # What the program listed for itself is exposed anyway.
        searched = {path for path, access in listed.items() if access.python_details == ("import",)}
        for path, access in files_read(self._seen, self._placed(), SUFFIXES).items():
            for root in self._roots:
                name = path.removeprefix(root + "/").partition("/")[0].partition(".")[0]
                if is_within(path, root) and os.path.dirname(path) in searched and name.isidentifier():
                    wanted.setdefault(name, access.who)
        for module, who in sorted(wanted.items()):
            if not self.policy.import_rule(module):
                self._add("python-import", module, who)

    def _programs(self) -> None:
        files = self._placed()
        started = {path: access for path, access in self._seen.made("exec").items() if os.path.isfile(path)}
        if self.policy.allows_system_programs:
            if not any(map(files.deny_exec, started)):
                return
            # The first exec rule will take the system's programs away, so all are named.
        else:
            started = {path: access for path, access in started.items() if files.deny_exec(path)}
        implied = {resolve(path) for program in started for path in programs.interpreters(program)}
        for path, access in sorted(started.items()):
            if path not in implied:
                self._add("exec", _program_name(path, access) or self._portable(path), access.who)

    def _calls(self) -> None:
        for name, access in sorted(self._seen.made("call").items()):
            denial = self.policy.deny_call(name) if call_table.canonical(name) == name else None
            if denial and not denial.rule:
                self._add("python-api", f"ALLOW:{name}", access.who)

    def _portable(self, path: str) -> str:
        return portable_path(path, self.policy.directory, home())

    def _files(self) -> None:
        chooser = PathChooser(self._seen, self._placed(), self._is_runs_own)
        links = _links_in(self.policy.directory)
        for key, paths in zip(("expose-ro", "expose-rw"), chooser.choose(), strict=True):
            for path, access in paths.items():
                # The program most likely came through the project's link, and that name moves with the project.
                through = next((link + path[len(end) :] for link, end in links.items() if is_within(path, end)), path)
                self._add(key, self._portable(through), access.who)
        for path, (verb, access) in chooser.unmet.items():
            self.unmet.append(
                f"{access.who or 'the program'} {verb} {self._portable(path)}, which is too wide to grant"
            )

    def _provider(self) -> None:
        """A view hides what the program only looked at. A rule for such a path would also let it be read."""
        looks = self._seen.made("look")
        if not (looks and self._seen.has_kernel and capabilities_of(self.policy).has_namespaces):
            return
        files = self._placed()
        granted = (self.policy.directory, *(grant.path for grant in files.grants))
        on_the_way = {folder for path in granted for folder in lineage(path)}
        for path, access in looks.items():
            if path in on_the_way or self._is_runs_own(path) or is_within(path, "/proc") or not files.deny_list(path):
                continue
            look = printable(f"{access.who.partition(', through ')[0]} looked at {self._portable(path)}")
            if written := self.policy.rule_for("os-sandbox"):
                self.unmet.append(f"{look}, which may seem missing under {written.text}")
            else:
                self._add("os-sandbox", "landlock", look)
            return

    def _network(self) -> None:
        wanted: dict[tuple[str, str, str], dict[int, Access]] = {}
        for action, direction in (("connect", "OUT"), ("listen", "IN")):
            for target, access in self._seen.made(action).items():
                endpoint = _ENDPOINT.fullmatch(target)
                if not endpoint or (number := addresses.parse_address(endpoint[2])) is None:
                    continue
                protocol, address, port = endpoint.groups()
                names = list(filter(None, map(normal_name, access.details)))
                number = addresses.destination(number) if direction == "OUT" else number
                for host in names or [addresses.format_address(number)]:
                    denial = self.policy.network.deny(direction, protocol, address, int(port), [host])
                    if denial and not denial.rule:
                        wanted.setdefault((protocol, host, direction), {})[int(port)] = access
        serves_udp = any(target.startswith("udp|") for target in self._seen.made("listen"))
        for (protocol, host, direction), ports in wanted.items():
            may_answer = serves_udp and (protocol, direction) == ("udp", "OUT")
            fields = dict.fromkeys(self._port(port, may_answer) for port in sorted(ports))
            self._add("net", f"ALLOW|{protocol}|{host}|{','.join(fields)}|{direction}", next(iter(ports.values())).who)
        self._settle()
        for name, access in self._seen.made("lookup").items():
            denial = self.policy.deny_lookup(name)
            if denial and denial.suggestion and normal_name(name) != "localhost":
                self._add("net", f"ALLOW|tcp|{normal_name(name)}|0|OUT", f"{access.who}; only looked up")
                self._settle()

    def _port(self, port: int, may_answer: bool) -> str:
        """The variable that held the port, if the program read one. A small number could be anything."""
        holders = [name for name, value in os.environ.items() if value.strip() == str(port) and is_variable_name(name)]
        read = self._seen.made("env")
        likely = [name for name in holders if name in read and (port >= 1024 or "PORT" in name.upper())]
        if port and likely:
            return f"${{{likely[0]}}}"
        return f"{_FIRST_CLIENT_PORT}-65535" if may_answer and port >= _FIRST_CLIENT_PORT else str(port)

    def _variables(self) -> None:
        wanted = {name: access.who for name, access in self._seen.made("env").items()}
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
            try:
                (rule,) = keys.Line(key, field, "learned", self.policy.directory, "", os.environ).rules()
            except (Mistake, ValueError):
                continue
            if rule.key.startswith("eval-") and "*" not in rule.value and "$" not in field:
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


def _program_name(path: str, access: Access) -> str | None:
    """A bare name that finds this program here, and so is likely to find it on another host."""
    if path == resolve(sys.executable):
        return "python"
    for name in map(os.path.basename, (*access.kernel_details, "sh", path)):
        if name and path in map(resolve, programs.find(name)):
            return quote(name)
    return None


def _links_in(directory: str) -> dict[str, str]:
    try:
        with os.scandir(directory) as entries:
            links = {entry.path: resolve(entry.path) for entry in entries if entry.is_symlink()}
    except OSError:
        return {}
    return {link: end for link, end in links.items() if not is_within(end, directory) and not is_within(directory, end)}
