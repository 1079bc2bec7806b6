"""The Python layer alone, the kernel alone and `pinfold explain` agree on generated policies and paths."""

import json
import os
import random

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
