"""Whole operations, decided on made-up facts. Nothing here touches a file or a socket."""

import errno

import pytest

from pinfold import Policy
from pinfold._policy.decisions import Allow, Deny, Facts, Need, Rules
from pinfold._policy.decisions import file_operations as files
from pinfold._policy.decisions import network_operations as network
from pinfold._policy.decisions.files import FileRules, Grant
from pinfold._policy.decisions.suggestions import foldable_directories

POLICY = """
    expose-ro=/p/data
    expose-rw=/p/out
    expose-ro=/p/out/kept/final
    expose-rw=/p/new/deep/file
    expose-rw=/p/service.sock
    ignore=*.pem
    exec=/bin/sort
"""
DIRECTORIES = "/p /p/data /p/out /p/out/kept /p/out/keys /p/out/plain /p/out/closed /elsewhere".split()
FILES = "/p/data/a /p/secret /p/out/a /p/out/keys/k.pem /p/out/plain/a /p/out/policy /bin/sort /bin/cat".split()
FILES += "/elsewhere/a /p/out/other.sock /p/service.sock".split()
KINDS = dict.fromkeys(DIRECTORIES, files.DIRECTORY) | dict.fromkeys(FILES, files.FILE) | {"/p/out/link": files.LINK}


def rules_of(text=POLICY, shown=("/",)):
    policy = Policy.parse(text)
    accesses = {"expose-ro": "read", "expose-rw": "write", "exec": "exec"}
    grants = [Grant(rule.value, accesses[rule.key], "file", rule=rule) for rule in policy.rules if rule.key in accesses]
    grants.append(Grant("/dev/null", "write", "special", "basic devices"))
    protected = {"/p/out/policy": "a policy file"}
    return Rules(policy, FileRules(grants, policy.rules_for("ignore"), protected, {}, "/p"), shown)


def fetch_file_fact(fact):
    match fact:
        case files.KindOf():
            return KINDS.get(fact.path, files.MISSING)
        case files.NamesBelow(path="/p/out/closed"):
            return None
        case files.NamesBelow():
            return [path.removeprefix(fact.path) for path in KINDS if path.startswith(fact.path + "/")]
    return fact.path == "/p/out/own.sock"


def outcome(answer):
    if isinstance(answer, Allow):
        return "own" if answer.is_own else "ok"
    return errno.errorcode[answer.errno] + " hidden" * answer.is_hidden + " anyway" * answer.fails_anyway


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("Open('/p/data/a')", "ok"),
        ("Open('/p/data/a', writes=True)", "EACCES"),
        ("Open('/p/secret')", "EACCES"),
        ("Open('/p/absent')", "ENOENT anyway"),
        ("Open('/p/absent', creates=True)", "EACCES"),
        ("Open('/p/out/keys/k.pem')", "ENOENT hidden"),
        ("Open('/p/out/absent.pem')", "ENOENT hidden anyway"),
        ("Open('/p/out/policy', writes=True)", "EACCES"),
        ("Open('/dev/null', writes=True)", "ok"),
        ("Stat('/p/secret')", "ok"),
        ("Stat('/p/out/keys/k.pem')", "ENOENT hidden"),
        ("MakeDirectory('/p/out/new')", "ok"),
        ("MakeDirectory('/p/new/deep')", "ok"),
        ("MakeDirectory('/p/new/other')", "EACCES"),
        ("MakeDirectory('/p/data')", "EEXIST anyway"),
        ("MakeNode('/p/out/fifo')", "ok"),
        ("MakeNode('/p/new/deep')", "EACCES"),
        ("MakeSymlink('/p/out/new')", "ok"),
        ("MakeSymlink('/p/new/deep/file')", "EACCES"),
        ("Change('/p/out/a')", "ok"),
        ("Change('/p/data/a')", "EACCES"),
        ("Change('/p/data/absent')", "ENOENT anyway"),
        ("Change('/p/out/policy')", "EACCES"),
        ("Execute('/bin/sort')", "ok"),
        ("Execute('/bin/cat')", "EACCES"),
        ("Link('/p/out/a', '/p/out/b')", "ok"),
        ("Link('', '/p/out/b')", "ok"),
        ("Link('/p/data/a', '/p/out/b')", "EACCES"),
        ("Link('/p/out/a', '/p/data/b')", "EACCES"),
        ("Link('/p/out/a', '/p/new/deep/file')", "ok"),
        ("Link('/p/out/link', '/p/new/deep/file')", "EACCES"),
        ("Rename('/p/out/plain', '/p/out/b')", "ok"),
        ("Rename('/p/data/a', '/p/out/b')", "EACCES"),
        ("Rename('/p/out/a', '/p/data/b')", "EACCES"),
        ("Rename('/p/out/kept', '/p/out/b')", "EACCES"),
        ("Rename('/p/out/keys', '/p/out/b')", "EACCES"),
        ("Rename('/p/out/closed', '/p/out/b')", "EACCES"),
        ("Rename('/p/out/a', '/p/out/a.pem')", "ENOENT hidden"),
        ("Rename('/p/out/link', '/p/new/deep/file')", "EACCES"),
        ("Rename('/p/out/plain', '/p/out/keys', exchanges=True)", "EACCES"),
        ("BindUnix('/p/out/new.sock')", "ok"),
        ("BindUnix('/p/data/new.sock')", "EACCES"),
        ("BindUnix('\\0abstract')", "EACCES"),
        ("ConnectUnix('/p/service.sock')", "ok"),
        ("ConnectUnix('/p/out/own.sock')", "own"),
        ("ConnectUnix('/p/out/other.sock')", "ECONNREFUSED"),
        ("ConnectUnix('/p/out/absent.sock')", "ENOENT anyway"),
        ("ConnectUnix('\\0abstract')", "ECONNREFUSED"),
    ],
)
def test_file_operations(operation, expected):
    assert outcome(rules_of().settle(eval(operation, vars(files)), fetch_file_fact)) == expected


def test_an_error_tells_no_more_than_a_mount_namespace_shows():
    rules = rules_of(shown=["/p"])
    operations = files.Open, files.Stat, files.Change, files.MakeDirectory
    answers = [rules.settle(operation("/elsewhere/a"), fetch_file_fact) for operation in operations]
    assert [outcome(answer) for answer in answers] == ["ENOENT", "ENOENT", "ENOENT", "EACCES"]


def test_a_decision_asks_only_for_the_facts_that_it_needs():
    rules, facts = rules_of(), Facts()
    assert isinstance(rules.decide(files.Open("/p/data/a"), facts), Allow)
    need = rules.decide(files.Open("/p/secret"), facts)
    assert isinstance(need, Need) and need.fact == files.KindOf("/p/secret")
    facts[need.fact] = files.FILE
    answer = rules.decide(files.Open("/p/secret"), facts)
    assert isinstance(answer, Deny) and answer.denial.suggestion == "expose-ro=./secret"


NETWORK = """
    net=ALLOW|tcp|api.example.com|443|OUT
    net=ALLOW|*|10.0.0.0/8|*|OUT
    net=DENY|tcp|admin.example.com|*|OUT
    net=DENY|tcp|silent.example.com|22|OUT
    net=DENY|tcp|127.0.0.1|9001|OUT
    net=ALLOW|tcp|127.0.0.1|8000|IN
"""
ADDRESS_OF = {"api.example.com": "192.0.2.1", "admin.example.com": "10.0.0.2"}


def fetch_network_fact(fact):
    match fact:
        case network.NamesOf():
            names = [name for name in fact.look_up if ADDRESS_OF.get(name) == fact.address]
            return names, [name for name in fact.look_up if name not in ADDRESS_OF]
        case network.OwnListeners():
            return [("0.0.0.0", True)] if fact.port in (9000, 9001) else []
        case network.NameServers():
            return {"10.0.0.53"}
        case network.InHostsFile():
            return fact.name == "listed"
    return []


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("Connect('tcp', '192.0.2.1', 443)", "ok"),
        ("Connect('tcp', '::ffff:192.0.2.1', 443)", "ok"),
        ("Connect('tcp', '192.0.2.1', 80)", "ECONNREFUSED"),
        ("Connect('tcp', '192.0.2.2', 443)", "ECONNREFUSED"),
        ("Connect('tcp', '10.0.0.1', 80)", "ok"),
        ("Connect('tcp', '10.0.0.2', 80)", "ECONNREFUSED"),
        ("Connect('tcp', '10.0.0.1', 22)", "ECONNREFUSED"),
        ("Connect('tcp', '127.0.0.1', 9000)", "own"),
        ("Connect('tcp', '127.0.0.1', 9001)", "ECONNREFUSED"),
        ("Connect('tcp', '192.0.2.2', 9000)", "ECONNREFUSED"),
        ("Connect('udp', '10.0.0.1', 53)", "ok"),
        ("Connect('udp', '10.0.0.53', 53)", "own"),
        ("Connect('udp', '192.0.2.2', 0, sends=False)", "ECONNREFUSED anyway"),
        ("Bind('tcp', '127.0.0.1', 8000)", "ok"),
        ("Bind('tcp', '0.0.0.0', 8000)", "EACCES"),
        ("Bind('tcp', '0.0.0.0', 0)", "ok"),
        ("Bind('udp', '0.0.0.0', 0)", "ok"),
        ("Bind('udp', '127.0.0.1', 0)", "EACCES"),
        ("Listen('127.0.0.1', 8000)", "ok"),
        ("Listen('127.0.0.1', 0)", "EACCES"),
        ("LookUp('api.example.com')", "ok"),
        ("LookUp('listed')", "ok"),
        ("LookUp('other.example.com')", "ECONNREFUSED"),
    ],
)
def test_network_operations(operation, expected):
    assert outcome(rules_of(NETWORK).settle(eval(operation, vars(network)), fetch_network_fact)) == expected


@pytest.mark.parametrize(
    ("path", "now", "links", "expected"),
    [
        ("/m/new/a", "/m/new", ["/m/link"], "ok"),
        ("/m/other/a", "/m/new", ["/m/link"], "EACCES"),
        ("/m/new/k.pem", "/m/new", ["/m/link"], "EACCES"),
        ("/m/new/a", "/m/new", ["/m/link", "/p/out/link"], "EACCES"),
        ("/m/new/a", "/m/new", ["/m/link", "/proc/self/cwd"], "EACCES"),
        ("/m/new/a", "", ["/m/link"], "EACCES"),
    ],
)
def test_a_rule_follows_only_the_links_that_the_host_has_changed(path, now, links, expected):
    policy = Policy.parse("expose-ro=/m/link\nexpose-rw=/p/out\nignore=*.pem")
    grants = [
        Grant("/m/old", "read", "directory", rule=policy.rule_for("expose-ro")),
        Grant("/p/out", "write", "directory", rule=policy.rule_for("expose-rw")),
    ]
    rules = Rules(policy, FileRules(grants, policy.rules_for("ignore"), {}, {}, "/p"))

    def fetch(fact):
        return (now, links) if isinstance(fact, files.ResolvesTo) else files.FILE

    assert outcome(rules.settle(files.Open(path), fetch)) == expected
    assert outcome(rules.settle(files.Open(path, writes=True), fetch)) == "EACCES"


@pytest.mark.parametrize(
    ("operation", "suggestion"),
    [
        ("Open('/p/a/report.csv', creates=True)", "expose-rw=./a/report.csv"),
        ("Open('/p/a/myReport2.csv', creates=True)", "expose-rw=./a/myReport2.csv"),
        ("Open('/p/a/report-2031-05-17.csv', creates=True)", "expose-rw=./a"),
        ("Open('/p/report-2031-05-17.csv', creates=True)", "expose-rw=./report-2031-05-17.csv"),
        ("Open('/p/a/sedqXb3Tz', creates=True, exclusive=True)", "expose-rw=./a"),
        ("Open('/tmp/tmpq0x3b1tz', creates=True)", ""),
        ("MakeDirectory('/p/toolz-1.0.0')", "expose-rw=./toolz-1.0.0"),
        ("MakeSymlink('/p/a/link')", "expose-rw=./a"),
        ("MakeSymlink('/tmp/link')", ""),
    ],
)
def test_a_suggestion_names_a_path_that_lasts(operation, suggestion):
    assert rules_of().settle(eval(operation, vars(files)), fetch_file_fact).denial.suggestion == suggestion


@pytest.mark.parametrize(
    ("rules", "names", "is_folded"),
    [
        ("expose-rw=/p/out/1", "1 .gitkeep", True),
        ("expose-rw=/p/out/1", "1 other", False),
        ("expose-ro=/p/out/1", "1", False),
        (" ".join(f"expose-ro=/p/out/{n}" for n in range(4)), "1 other", True),
        (" ".join(f"expose-ro=/p/out/{n}" for n in range(4)), "1 .env", False),
        ("expose-rw=/p/1", "1", False),
        ("expose-rw=/tmp/1", "1", False),
    ],
)
def test_a_directory_is_suggested_where_learn_would_fold_its_files(rules, names, is_folded):
    placed = rules_of(rules.replace(" ", "\n"))
    assert bool(foldable_directories(placed.files, lambda _: names.split())) == is_folded


def test_no_directory_is_suggested_above_the_rule_that_refuses():
    rules = rules_of("expose-ro=/p/repo/.git")
    rules.files.foldable = [("expose-rw", "/p/repo")]
    answers = [rules.settle(files.Open(f"/p/repo/{name}", creates=True), fetch_file_fact) for name in ("a", ".git/a")]
    assert [answer.denial.suggestion for answer in answers] == ["expose-rw=./repo", "expose-rw=./repo/.git/a"]
