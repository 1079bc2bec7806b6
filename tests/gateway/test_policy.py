"""`http=` and `secret=` as parts of the policy: reading, reviewing, learning, and the Python interface."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

import pinfold
from gateway.stand_in import TOKEN
from pinfold import ConfigSyntaxError, Policy
from pinfold._cli import main
from support.manual import blocks

ALLOW, SECRET = "http=ALLOW|GET|https://api.test/v1/*\n", "secret=API_TOKEN|https://api.test\n"
NET = "net=ALLOW|tcp|api.test|443|OUT\n"
FETCH = """
def fetch(url, method="GET"):
    import os, urllib.error, urllib.request
    request = urllib.request.Request(url, None, {"Authorization": os.environ["API_TOKEN"]}, method=method)
    try:
        return urllib.request.urlopen(request).read().decode()
    except urllib.error.HTTPError as error:
        return str(error)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, text in files.items():
            Path(name).write_text(text)
        return main(list(arguments)), capsys.readouterr().out

    return run


def test_spellings_mean_the_same():
    spelled = "HTTP = allow | head, get | HTTPS://API.test.:443/v1/*  # a note\nsecret = API_TOKEN | https://api.test/"
    assert Policy.parse(spelled) == Policy.parse(ALLOW.replace("GET", "GET,HEAD") + SECRET)
    assert all(Policy.parse(block).gateway_origins for block in blocks("docs/http.md", "ini"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("http=DENY|DELTE|https://api.test", "did you mean 'DELETE'"),
        ("http=DENY|GET POST|https://api.test", "a method must be"),
        ("http=DENY|*|api.test/admin", "expected a URL"),
        ("http=DENY|*|https://api.test/a https://api.test/b", "expected a URL"),
        ("http=DENY|*|https://api.test/a,https://api.test/b", "one URL"),
        ("http=DENY|*|https://*.test", "no wildcard"),
        ("http=DENY|*|https://api.test/a?b=c", "query"),
        ("http=DENY|*|https://api.test/users/{id}", "write *"),
        ("http=DENY|*|https://api.test/users/:id", "write *"),
        ("http=DENY|*|https://api.test/users/.*", "write *"),
        ("http=DENY|https://api.test", "three fields"),
        ("http=ALLOW|*|https://me:stand-in@api.test", "use secret="),
        ("secret=API_TOKEN", "two fields"),
        ("secret=${API_TOKEN}|https://api.test", "the name of"),
        ("secret=API_TOKEN|http://api.test", "only to loopback"),
        ("secret=API_TOKEN|https://api.test/v1", "whole origin"),
        (SECRET + "env=API_TOKEN=${API_TOKEN}", "remove that rule"),
        (SECRET + "env=OTHER=${UNSET:-${API_TOKEN}}", "remove that rule"),
        (SECRET + "env=*=${*}", "add unenv=API_TOKEN"),
    ],
)
def test_a_mistake_is_an_error(monkeypatch, text, message):
    monkeypatch.setenv("API_TOKEN", "stand-in")
    with pytest.raises(ConfigSyntaxError) as error:
        Policy.parse(text)
    assert message in str(error.value) and "stand-in" not in str(error.value)


def test_the_filtered_environment_never_has_the_value():
    host = {"API_TOKEN": TOKEN, "OTHER": "a"}
    for policy in (Policy.parse(SECRET + "env=*=${*}\nunenv=API_TOKEN"), Policy.parse(SECRET).for_learning()):
        assert policy.environment(host) == {"OTHER": "a"}


def test_check(command):
    report = json.loads(command("check", "--json", "p", p=ALLOW + SECRET + "env=OTHER_KEY=${OTHER_KEY}")[1])
    assert [(right["right"], right["layer"]) for right in report["rights"][:2]] == [
        ("send GET to https://api.test/v1/*", "gateway"),
        ("use API_TOKEN in requests to https://api.test, without reading it", "gateway"),
    ]
    (warning,) = report["warnings"]
    assert "secret=OTHER_KEY|https://" in warning["message"]
    assert "grants no network" in command("check", "p", p=SECRET)[1]
    assert "any request to this origin" in command("check", "p", p=SECRET + NET)[1]
    assert "goes round" in command("check", "p", p=ALLOW + "net=ALLOW|tcp|@public|443|OUT")[1]


def test_explain(command):
    def explain(*question):
        return command("explain", "--policy", "p", *question, p=ALLOW + SECRET + "net=ALLOW|tcp|open.test|443|OUT")

    assert explain("http", "https://api.test/v1/a?b") == (
        0,
        f"allowed: http 'https://api.test/v1/a?b': by '{ALLOW[:-1]}' (p:1)\n",
    )
    status, text = explain("http", "POST", "https://api.test/v1/x/../a")
    assert status == 1 and text.endswith("add: http=ALLOW|POST|https://api.test/v1/a\n")
    assert [explain("http", "PUT", f"https://{host}/a")[0] for host in ("open.test", "closed.test")] == [0, 1]
    assert "secret=API_TOKEN" in explain("env", "API_TOKEN")[1]


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ("", ALLOW),
        (ALLOW, ALLOW.replace("GET", "GET,POST")),
        (ALLOW, ALLOW.replace("/v1/*", "/*")),
        (ALLOW, NET),
        (ALLOW + NET, NET),
        (ALLOW + "http=DENY|*|https://api.test/v1/admin", ALLOW),
        (NET + "http=DENY|DELETE|https://api.test", NET),
        (ALLOW, ALLOW + SECRET),
        (SECRET, "env=API_TOKEN=${API_TOKEN}"),
    ],
)
def test_diff(command, narrow, wide):
    assert command("diff", "a", "b", a=narrow, b=wide)[0] == 1 and command("diff", "b", "a")[0] == 0


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("policy", "value", "message"),
    [
        (SECRET, "", "API_TOKEN is not set"),
        (SECRET, "two\nlines", "no header can carry"),
        (SECRET + "\nsecret=PART|https://other.test", "a stand-in, longer", "contains another secret"),
        (ALLOW + "os-sandbox=subprocess", TOKEN, "cannot enforce http="),
    ],
)
def test_a_run_that_cannot_keep_the_rules_does_not_start(project, policy, value, message):
    result = project.run("print('ran')", policy, env={"API_TOKEN": value, "PART": "a stand-in"})
    assert (result.returncode, result.stdout) == (125, "") and message in result.stderr and "lines" not in result.stderr


@pytest.mark.kernel
def test_learning_keeps_the_secret_and_adds_the_requests(project, api):
    project.environment |= {"API_TOKEN": f"{TOKEN}\n", "SSL_CERT_FILE": str(api.trust)}
    calls = f"""
        print(fetch("{api.url}/v1/a$b*?c=d", "POST"), *(fetch("{api.url}/v1/items/%d" % n) for n in range(9)))
        print(fetch("{api.url}/v1/echo").startswith("<pinfold_"))
    """
    project.prepare(FETCH + textwrap.dedent(calls), f"secret=API_TOKEN|{api.url}")
    learning = project.pinfold("learn", "main.py")
    learned = (project / ".py-sandboxes").read_text()
    lines = [line.split()[0] for line in learned.splitlines() if line.startswith(("http", "net", "secret", "env=API"))]
    requests = ["POST|URL/v1/a%24b%2A", "GET|URL/v1/echo", "GET|URL/v1/items/*"]
    assert lines == [
        f"secret=API_TOKEN|{api.url}",
        *(f"http=ALLOW|{each}".replace("URL", api.url) for each in requests),
    ]
    assert TOKEN not in learned + learning.stdout + learning.stderr
    assert project.pinfold("run", "main.py").output == learning.output == " ".join(["ok 0"] * 10) + "\nTrue"
    assert {request.headers["Authorization"] for request in api.seen} == {TOKEN}


@pytest.mark.kernel
def test_the_python_interface(api, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", TOKEN)
    monkeypatch.setenv("SSL_CERT_FILE", str(api.trust))
    policy = Policy.parse(f"preset=agent\nsecret=API_TOKEN|{api.url}\nhttp=ALLOW|GET|{api.url}/v1/*")
    with pinfold.Interpreter(policy) as py:
        echo = py.run(f"{FETCH}\nfetch('{api.url}/v1/echo')")
        refused = py.run(f"fetch('{api.url}/v1/a', 'DELETE')")
    assert echo.value.startswith("<pinfold_") and echo.denials == []
    assert "403" in refused.value and f"add: http=ALLOW|DELETE|{api.url}/v1/a" in refused.value
    assert [denial.suggestion for denial in refused.denials] == [f"http=ALLOW|DELETE|{api.url}/v1/a"]

    def fetch(url):
        import urllib.request

        request = urllib.request.Request(url, None, {"Authorization": os.environ["API_TOKEN"]})
        return urllib.request.urlopen(request).read()

    with pinfold.Executor(policy, 1) as pool:  # It kills all other processes after each task, but not the gateway.
        assert list(pool.map(fetch, [f"{api.url}/v1/a"] * 2)) == [b"ok 0"] * 2
    assert pinfold.sandbox(fetch, policy=policy)(f"{api.url}/v1/a") == b"ok 0"
    assert [request.headers["Authorization"] for request in api.seen] == [TOKEN] * 4


@pytest.mark.kernel
def test_a_missing_extra_is_named(project):
    project.write(".py-sandboxes", ALLOW)
    root = os.path.dirname(os.path.dirname(pinfold.__file__))
    result = project.execute([sys.executable, "-S", "-m", "pinfold", "run", "-c", ""], env={"PYTHONPATH": root})
    assert result.returncode == 125 and "install Pinfold as pinfold[http]" in result.stderr
