"""The ways to start the program's first process. Each can probe the host, make a plan, and start.

A provider says what it can do in `capabilities`, and nothing else tests its name. To add one, give it a row in
`_policy/capabilities.py`, a subclass here, and a place in `_CANDIDATES`.
"""

import _signal
import os

from pinfold._os.child import last_steps, mount_namespace
from pinfold._os.linux import procfs
from pinfold._os.mount_layout import MountLayout
from pinfold._os.plan import Plan
from pinfold._os.providers import host_facts
from pinfold._policy.capabilities import CAPABILITIES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.job import PreparedJob
    from pinfold._policy import Policy
    from pinfold._policy.decisions.files import FileRules


class NamespacesRefused(Exception):
    """The host withholds what this provider needs. Nothing has run, so another one may be tried."""


class Provider:
    """Starts a plain child process. By itself that is `subprocess` and `none`."""

    def __init__(self, name: str, *, can_fork: bool = False) -> None:
        self.capabilities = CAPABILITIES[name]
        self.can_fork = can_fork  # It can start a program that is a fork of a template.

    def probe(self, policy: "Policy", files: "FileRules", job: "PreparedJob") -> host_facts.HostFacts | None:
        """Raises SandBoxError, with the remedy, on a host that cannot hold the rules. None if no kernel is involved."""
        return host_facts.gather(policy, files, job) if self.capabilities.has_kernel else None

    def plan(self, policy: "Policy", files: "FileRules", host: host_facts.HostFacts, **watchers: bool) -> Plan:
        return Plan(policy, files, host, mounts=None, **watchers)

    def start(self, recipe: last_steps.Recipe, channel: int, plan: Plan | None, files: "FileRules") -> int:
        """Returns the id of our new child, which may still find its namespaces refused and say so on `channel`."""
        pid = os.fork()
        if pid == 0:
            last_steps.become_program(recipe, channel)
        return pid

    def parent_of_program(self, child: int) -> int:
        """The process below which all confined ones are, given what `start` returned."""
        return os.getpid()


class Unshare(Provider):
    def __init__(self, *, shows_nearby: bool) -> None:
        super().__init__("unshare", can_fork=True)
        self._shows_nearby = shows_nearby

    def plan(self, policy: "Policy", files: "FileRules", host: host_facts.HostFacts, **watchers: bool) -> Plan:
        mounts = MountLayout(files, host, shows_nearby=self._shows_nearby, shows_all=watchers.get("asks", False))
        return Plan(policy, files, host, mounts=mounts, can_mask_proc=True, **watchers)

    def start(self, recipe: last_steps.Recipe, channel: int, plan: Plan | None, files: "FileRules") -> int:
        """The child is its own probe: on Ubuntu 24.04 a user namespace can be made, but nothing can be done in it."""
        from pinfold._os.linux import namespaces, raw

        assert plan and plan.mounts
        user, group, root = os.geteuid(), os.getegid(), plan.host.run_directory + "/root"
        os.mkdir(root)
        try:
            pid = namespaces.fork_into_new(plan.hides_network)
        except BlockingIOError:
            raise  # No process can be started at all, which says nothing about namespaces.
        except OSError as error:
            raise NamespacesRefused(str(error)) from None
        if pid == 0:
            try:
                raw.syscall("prctl", raw.PR_SET_PDEATHSIG, _signal.SIGKILL)
                namespaces.keep_identity(user, group)
                mount_namespace.build(plan.mounts, root)
                if plan.masks_proc:
                    mount_namespace.mask_proc(root, files, plan.host.run_directory)
                namespaces.enter_root(root)
                os.chdir(plan.host.working_directory)
            except BaseException as error:
                last_steps.give_up(channel, last_steps.NO_NAMESPACES, str(error))
            if recipe.forked_program:  # A fork server reaps, so it can be process 1 itself. That saves a process.
                last_steps.become_program(recipe, channel)
            last_steps.be_first_process(recipe, channel)
        return pid

    def parent_of_program(self, child: int) -> int:
        return child


class Bubblewrap(Provider):
    def plan(self, policy: "Policy", files: "FileRules", host: host_facts.HostFacts, **watchers: bool) -> Plan:
        return Plan(policy, files, host, mounts=MountLayout(files, host, shows_nearby=False), **watchers)

    def start(self, recipe: last_steps.Recipe, channel: int, plan: Plan | None, files: "FileRules") -> int:
        from pinfold._os.providers import bubblewrap

        assert plan and plan.mounts
        return bubblewrap.start(recipe, channel, plan.mounts, plan.hides_network, files)

    def parent_of_program(self, child: int) -> int:
        return next(iter(procfs.children(child)), child)  # Process 1, unless all is over already.


_LANDLOCK = Provider("landlock", can_fork=True)
# For each value of os-sandbox=, the providers to try in turn.
_CANDIDATES = {
    "auto": (Unshare(shows_nearby=True), _LANDLOCK),
    "landlock": (_LANDLOCK,),
    "unshare": (Unshare(shows_nearby=False),),
    "bwrap": (Bubblewrap("bwrap"),),
    "subprocess": (Provider("subprocess"),),
    "none": (Provider("none"),),
}


def candidates(name: str, *, learning: bool = False) -> tuple[Provider, ...]:
    if learning and CAPABILITIES[name].has_namespaces:
        return (_LANDLOCK,)  # A mount namespace would hide what the run is about to need.
    return _CANDIDATES[name]
