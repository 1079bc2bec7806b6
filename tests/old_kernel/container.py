"""`container.py BUNDLE COMMAND ...` writes the config.json with which crun starts a container as Podman would.

The seccomp profile is the one that golang-github-containers-common installs. It is in Podman's own format, in which a
rule may depend on the architecture and on the container's capabilities; this turns it into the OCI format.
"""

import json
import platform
import subprocess
import sys
from pathlib import Path

ARCHITECTURE, SECCOMP_ARCHITECTURE = {
    "x86_64": ("amd64", "SCMP_ARCH_X86_64"),
    "aarch64": ("arm64", "SCMP_ARCH_AARCH64"),
}[platform.machine()]
# `default_capabilities` in /usr/share/containers/containers.conf.
NAMES = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
CAPABILITIES = [f"CAP_{name}" for name in NAMES.split()]


def applies(rule):
    includes, excludes = rule.get("includes", {}), rule.get("excludes", {})
    return (
        ARCHITECTURE in includes.get("arches", [ARCHITECTURE])
        and ARCHITECTURE not in excludes.get("arches", [])
        and set(includes.get("caps", [])) <= set(CAPABILITIES)
        and set(excludes.get("caps", [])).isdisjoint(CAPABILITIES)
    )


def seccomp():
    profile = json.loads(Path("/usr/share/containers/seccomp.json").read_text())
    kept = ("names", "action", "args", "errnoRet")
    return {
        "defaultAction": profile["defaultAction"],
        "defaultErrnoRet": profile["defaultErrnoRet"],
        "architectures": [SECCOMP_ARCHITECTURE],
        "syscalls": [
            {key: rule[key] for key in kept if rule.get(key)} for rule in filter(applies, profile["syscalls"])
        ],
    }


bundle, *command = sys.argv[1:]
subprocess.run(["crun", "spec"], cwd=bundle, check=True)
file = Path(bundle, "config.json")
config = json.loads(file.read_text())
config["root"] = {"path": "rootfs", "readonly": False}
config["linux"]["seccomp"] = seccomp()
config["process"] |= {
    "terminal": False,
    "args": command,
    "cwd": "/project",
    "noNewPrivileges": False,
    "rlimits": [{"type": "RLIMIT_NOFILE", "hard": 65536, "soft": 65536}],
    "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), CAPABILITIES),
}
file.write_text(json.dumps(config))
