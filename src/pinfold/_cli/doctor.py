"""`pinfold doctor`: what this host can enforce, and how to get the rest. Each provider is tried for real."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from typing import Any

from pinfold._cli.output import argument_parser
from pinfold._errors import SandBoxError
from pinfold._os import providers, python_command
from pinfold._os.providers import host_facts
from pinfold._policy.capabilities import CAPABILITIES

_SECONDS_FOR_A_START = 60
# The supervisor performs this call, so a host that lets a program start but keeps the supervisor out fails here.
_TRIAL = "import os; os.mkdir(os.environ['TMPDIR'] + '/trial')"
_NAMESPACE_REMEDY = (
    "optional; on Ubuntu 24.04 allow user namespaces for this Python in AppArmor, in Docker use a profile that allows "
    "unshare and mount"
)


def main(arguments: list[str]) -> int:
    as_json = argument_parser("doctor", "Show what this host can enforce.").parse_args(arguments).json
    report = _examine()
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
    return 0 if report["auto"] else 1


def _examine() -> dict[str, Any]:
    of_auto = [provider.capabilities.name for provider in providers.candidates("auto")]
    try:
        abi, obstacle = host_facts.require_kernel(), ""
    except SandBoxError as error:
        abi, obstacle = 0, str(error)
    tried = {
        name: {"available": False, "reason": obstacle} if obstacle and provider.has_kernel else _try(name)
        for name, provider in CAPABILITIES.items()
        if provider.confines and name != "auto"
    }
    return {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "landlock_abi": abi,
        "auto": next((name for name in of_auto if tried[name]["available"]), None),
        "providers": tried,
        "protections": _protections(abi, tried),
    }


def _try(provider: str) -> dict[str, Any]:
    code = python_command.calling("pinfold._cli", f"main(['run', '--os-sandbox={provider}', '-c', {_TRIAL!r}])")
    with tempfile.TemporaryDirectory() as empty:
        try:
            result = subprocess.run(
                [sys.executable, "-P", "-c", code],
                cwd=empty,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_SECONDS_FOR_A_START,
            )
        except subprocess.TimeoutExpired:
            return {"available": False, "reason": "a trial run did not end"}
    reason = "".join(result.stderr.strip().removeprefix("pinfold: ").split("\n")[-1:])
    available = result.returncode == 0 and not result.stderr.startswith("pinfold: ")
    return {"available": available, "reason": "" if available else reason or f"exit status {result.returncode}"}


def _protections(abi: int, tried: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    working = [CAPABILITIES[name] for name, trial in tried.items() if trial["available"]]
    base, hides = any(each.has_kernel for each in working), any(each.has_namespaces for each in working)

    def by(first_abi: int, with_it: str, without: str) -> str:
        return with_it if abi >= first_abi else f"{without} (Landlock has it from ABI {first_abi})"

    borrows = bool(abi) and host_facts.can_borrow_descriptors()
    means = {
        "reading and writing files": "Landlock, and the supervisor for ignore= and read-only parts",
        "truncating files": by(3, "Landlock and the supervisor", "seccomp and the supervisor"),
        "renaming, linking and metadata": "the supervisor",
        "network addresses and ports": by(4, "the supervisor, with Landlock behind it", "seccomp and the supervisor"),
        "sockets": "borrowed with pidfd_getfd" if borrows else "made by the supervisor (pidfd_getfd is refused)",
        "name lookups and Unix sockets": "the supervisor",
        "new programs": "the supervisor and Landlock",
        "signals to other processes": by(6, "Landlock", "seccomp and the supervisor"),
        "tracing and tuning other processes": "seccomp and the supervisor",
        "keystrokes pushed into the terminal": "seccomp",
        "capabilities": "dropped, with no_new_privs"
        + (", root's too" if os.name == "posix" and not os.geteuid() else ""),
        "limits for the whole tree": "the supervisor",
    }
    rows = [
        {"name": name, "available": base, "detail": how if base else "see the provider landlock"}
        for name, how in means.items()
    ]
    hiding = "user, mount and PID namespaces" if hides else _NAMESPACE_REMEDY
    return [*rows, {"name": "hiding that other paths and processes exist", "available": hides, "detail": hiding}]


def _as_text(report: dict[str, Any]) -> str:
    def mark(available: bool) -> str:
        return "yes" if available else "NO "

    lines = [f"{report['system']}, Python {report['python']}, Landlock ABI {report['landlock_abi'] or 'none'}", ""]
    lines.append("Providers")
    lines += [f"  {mark(each['available'])}  {name:11}{each['reason']}" for name, each in report["providers"].items()]
    lines += ["", "Protections"]
    lines += [f"  {mark(each['available'])}  {each['name']:45}{each['detail']}" for each in report["protections"]]
    lines += [
        "",
        f"os-sandbox=auto chooses {report['auto']}." if report["auto"] else "os-sandbox=auto refuses to start.",
    ]
    return "\n".join(line.rstrip() for line in lines)
