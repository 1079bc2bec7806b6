"""The Python layer alone, the kernel alone and `pinfold explain` agree on every operation, for generated policies."""

import json
import os
import random
import shutil
import socket
from contextlib import ExitStack

import pytest

from pinfold._cli import explain

FOLDERS = ["a", "a/b", "a/b/c", "a/.git", "ab", "ab/b", "d e"]
NAMES = ["f.txt", "k.pem", ".env"]
FILES = [f"{folder}/{name}" for folder in [".", *FOLDERS] for name in NAMES]
PATTERNS = [".env", "*.pem", ".*", "c", "b/f.txt", "**/c/*.txt"]

PROBE = """
    import json, sys
    def allowed(path, mode):
        try:
            open(path, mode).close()
        except (PermissionError, FileNotFoundError):
            return False
        except OSError as error:
            assert error.errno == 30, error  # A read-only mount.
            return False
        return True
    print(json.dumps([allowed(path, {"read": "r", "write": "a"}[action]) for action, path in json.load(sys.stdin)]))
"""


def spell(path, project, chance):
    """One of the ways to name a file."""
    folder = os.path.dirname(path)
    if chance.random() < 0.2:
        return f"links/{FILES.index(path)}"
    if folder != "." and chance.random() < 0.2:
        return f"links/folder{FOLDERS.index(folder)}/../{os.path.basename(folder)}/{os.path.basename(path)}"
    return chance.choice([path, f"./{path}", path.replace("/", "//"), str(project / path)])


@pytest.mark.parametrize("seed", range(4))
def test_all_three_agree(project, provider, seed, capsys, monkeypatch):
    chance = random.Random(f"{provider}{seed}")
    for path in FILES:
        project.write(path)
    (project / "links").mkdir()
    for index, path in enumerate(FILES):
        (project / f"links/{index}").symlink_to(f"../{path}")
    for index, folder in enumerate(FOLDERS):
        (project / f"links/folder{index}").symlink_to(project / folder)
    places = chance.sample([".", *FOLDERS], 3) + chance.sample(FILES, 2)
    rules = [f"expose-{chance.choice(['ro', 'rw'])}={place}" for place in places]
    rules += [f"ignore={pattern}" for pattern in chance.sample(PATTERNS, seed % 3)]
    policy = "\n".join(["python-import=json, sys", "expose-ro=links", *rules])
    questions = [(chance.choice(["read", "write"]), spell(path, project, chance)) for path in chance.sample(FILES, 20)]

    def answers(**keywords):
        allowed = json.loads(project.run(PROBE, policy, input=json.dumps(questions), **keywords).output)
        return dict(zip(questions, allowed, strict=True))

    python_layer = answers(provider="subprocess")
    kernel = answers(provider=provider, options=["--py-sandbox=false"])
    monkeypatch.chdir(project.folder)
    explained = {question: explain.main(list(question)) == 0 for question in questions}
    capsys.readouterr()
    assert python_layer == explained, policy
    assert kernel == explained, policy
    assert set(explained.values()) == {True, False}


# Each question has names of its own, so that no answer depends on an earlier one.
EVERY_OPERATION = """
    import json, os, socket, subprocess, sys
    def on_socket(method, target):
        if target.startswith("./"):
            own, address = socket.socket(socket.AF_UNIX), target
        else:
            protocol, host, port = target.replace("//", "").split(":")
            own, address = socket.socket(type=2 if protocol == "udp" else 1), (host, int(port))
        with own:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            own.connect(address) if method == "connect" else own.bind(address)
            own.listen() if method == "listen" else None
    ACTIONS = {
        "list": os.listdir,
        "mkdir": os.mkdir,
        "mknod": os.mkfifo,
        "symlink": lambda path: os.symlink("anywhere", path),
        "remove": os.remove,
        "metadata": lambda path: os.chmod(path, 0o640),
        "rename": os.rename,
        "link": lambda old, new: os.link(old, new, follow_symlinks=False),
        "exec": lambda path: subprocess.run([path]),
    }
    def allowed(action, *targets):
        try:
            ACTIONS[action](*targets) if action in ACTIONS else on_socket(action, *targets)
        except OSError as error:
            assert error.errno in (1, 2, 13, 30, 111), (action, targets, error)
            return False
        return True
    print(json.dumps([allowed(*question) for question in json.load(sys.stdin)]))
"""
PLACES = ["t/a", "t/a/b", "t/a/b/c", "t/ab", "t/d e"]
LOOPBACK = ["127.0.0.1", "127.0.0.2"]


def file_questions(chance):
    """The questions, and what must exist for them: the kind of thing at each path."""
    questions, layout = [], {}

    def name(kind=None):
        path = f"./{chance.choice(PLACES)}/{len(layout)}{chance.choice(['', '', '', '', '.pem'])}"
        layout[path] = kind
        return path

    for _ in range(12):
        questions += [(action, name()) for action in ("mkdir", "mknod", "symlink", "bind")]
        questions += [
            ("list", name("directory")),
            ("remove", name(chance.choice(["file", "link"]))),
            ("metadata", name(chance.choice(["file", "link"]))),
            ("rename", name(chance.choice(["file", "link", "directory", "directory with a key"])), name()),
            ("link", name(chance.choice(["file", "link"])), name()),
        ]
    questions += [(action, name(kind)) for action, kind in [("exec", "program"), ("connect", "socket")] * 4]
    return questions, layout


def lay_out(layout, held):
    shutil.rmtree("t", ignore_errors=True)
    for place in PLACES:
        os.makedirs(place)
        open(f"{place}/target", "w").close()
    for index, (path, kind) in enumerate(layout.items()):
        if kind == "file":
            open(path, "w").close()
        elif kind == "link":
            os.symlink(os.path.abspath(PLACES[index % len(PLACES)] + "/target"), path)
        elif kind == "program":
            shutil.copy("/bin/true", path)
        elif kind == "socket":
            listen(held, socket.AF_UNIX, path)
        elif kind:
            os.mkdir(path)
            open(path + ("/k.pem" if "key" in kind else "/f"), "w").close()


def listen(held, family, address):
    server = held.enter_context(socket.socket(family))
    server.bind(address)
    server.listen()
    return server


def network_questions(chance, held):
    """Connections go to this test's own listeners. The ports to bind were free a moment ago."""
    served = [listen(held, socket.AF_INET, (host, 0)).getsockname() for host in LOOPBACK * 2]
    with ExitStack() as briefly:
        free = [listen(briefly, socket.AF_INET, (host, 0)).getsockname() for host in LOOPBACK * 2]
    free += [(host, 0) for host in LOOPBACK]
    questions = [("connect", f"{protocol}://{host}:{port}") for host, port in served for protocol in ("tcp", "udp")]
    for action, protocol in [("bind", "tcp"), ("bind", "udp"), ("listen", "tcp")]:
        questions += [(action, f"{protocol}://{host}:{port}") for host, port in free]
    rules = [f"net=ALLOW|udp|127.0.0.1|{served[0][1]}|OUT"]
    for direction, endpoints in (("OUT", served), ("IN", free)):
        for action in ("ALLOW", "ALLOW", "ALLOW", "DENY"):
            host, port = chance.choice(endpoints)
            fields = chance.choice(["tcp", "*"]), chance.choice([host, "@loopback"]), chance.choice([port, port, "*"])
            rules.append(f"net={action}|{'|'.join(map(str, fields))}|{direction}")
    return questions, rules


@pytest.mark.parametrize("seed", range(2))
def test_all_three_agree_on_every_operation(project, provider, seed, capsys, monkeypatch):
    chance = random.Random(f"{provider}{seed}")
    monkeypatch.chdir(project.folder)
    with ExitStack() as held:
        questions, layout = file_questions(chance)
        on_network, rules = network_questions(chance, held)
        questions += on_network
        accesses = "rw", "rw", "ro"
        rules += [
            f"expose-{access}=./{place}" for access, place in zip(accesses, chance.sample(PLACES, 3), strict=True)
        ]
        rules += [f"expose-rw={path}" for path, kind in layout.items() if kind is None and chance.random() < 0.1]
        for kind, key in (("program", "exec"), ("socket", "expose-rw")):
            rules += [f"{key}={path}" for path in [path for path in layout if layout[path] == kind][:2]]
        policy = "\n".join(["python-import=@stdlib", *rules, "ignore=*.pem" * (seed > 0)])

        def answers(**keywords):
            lay_out(layout, held)
            allowed = json.loads(project.run(EVERY_OPERATION, policy, input=json.dumps(questions), **keywords).output)
            return dict(zip(questions, allowed, strict=True))

        python_layer = answers(provider="subprocess")
        kernel = answers(provider=provider, options=["--py-sandbox=false"])
        lay_out(layout, held)
        explained = {question: explain.main(list(question)) == 0 for question in questions}
    capsys.readouterr()
    assert python_layer == explained, policy
    assert kernel == explained, policy
    assert set(explained.values()) == {True, False}
