"""Whole network operations, decided on made-up facts. Nothing here makes a socket or looks up a name."""

import errno

import pytest

from pinfold import Policy
from pinfold._policy.decisions import Allow, Deny, Facts, Need, Rules
from pinfold._policy.decisions import network_operations as network
from pinfold._policy.decisions.files import FileRules
from pinfold._policy.decisions.network_operations import Bind, Connect, Listen, LookUp, ToGateway, ToNameServer
from pinfold._policy.rule import Rule

ONE, TWO, RESOLVER = "93.184.216.34", "93.184.216.35", "10.0.0.53"
API = "net=ALLOW|tcp|api.test|443|OUT"


def rules_of(policy):
    return Rules(Policy.parse(policy) if isinstance(policy, str) else policy, FileRules([], [], {}, {}, "/app"))


class World:
    """`zone` is what a lookup would find. A name with None for its addresses gets no answer."""

    def __init__(self, zone=None, *, known=(), former=(), listeners=(), hosts=()):
        self.zone, self.known, self.former = zone or {}, set(known), list(former)
        self.listeners, self.hosts = list(listeners), hosts
        self.looked_up = []

    def fetch(self, fact):
        match fact:
            case network.NamesOf():
                self.looked_up += [name for name in fact.look_up if fact.afresh or name not in self.known]
                self.known.update(fact.look_up)
                names = [name for name in sorted(self.known) if fact.address in (self.zone.get(name) or ())]
                return names, [name for name in fact.look_up if self.zone.get(name, ()) is None]
            case network.FormerNamesOf():
                return self.former
            case network.OwnListeners():
                return self.listeners
            case network.NameServers():
                return {RESOLVER}
            case network.InHostsFile():
                return fact.name in self.hosts

    def decide(self, policy, operation):
        return rules_of(policy).settle(operation, self.fetch)


def kind(policy, operation, zone=None, **facts):
    return type(World(zone, **facts).decide(policy, operation))


def test_a_decision_asks_for_the_facts_that_it_lacks():
    need = rules_of(API).decide(Connect("tcp", ONE, 443), Facts())
    assert isinstance(need, Need)
    assert need.fact == network.NamesOf(ONE, (), afresh=False)


@pytest.mark.parametrize(
    ("policy", "known", "looked_up"),
    [
        (API, ["api.test"], []),
        (API, [], ["api.test"]),
        (f"{API}\nnet=ALLOW|tcp|other.test|80|OUT", [], ["api.test"]),
        (f"{API}\nnet=ALLOW|tcp|{ONE}|443|OUT", [], []),
        ("net=ALLOW|tcp|@public|443|OUT\nnet=DENY|*|bad.test|*|OUT", [], ["bad.test"]),
    ],
)
def test_names_are_looked_up_only_where_they_could_change_the_answer(policy, known, looked_up):
    world = World({"api.test": [ONE]}, known=known)
    assert type(world.decide(policy, Connect("tcp", ONE, 443))) is Allow
    assert world.looked_up == looked_up


def test_a_refusal_names_the_host_and_the_rule_to_add():
    answer = World({"api.test": [ONE]}, known=["api.test"]).decide(API, Connect("tcp", ONE, 80))
    assert (answer.errno, answer.denial.suggestion) == (errno.ECONNREFUSED, "net=ALLOW|tcp|api.test|80|OUT")


def test_a_former_name_under_a_wildcard_counts_only_if_it_still_has_the_address():
    policy, connect = "net=ALLOW|tcp|*.cdn.test|443|OUT", Connect("tcp", ONE, 443)
    assert kind(policy, connect, {"a.cdn.test": [ONE]}, former=["a.cdn.test"]) is Allow
    assert kind(policy, connect, {"a.cdn.test": [TWO]}, former=["a.cdn.test"]) is Deny


@pytest.mark.parametrize(("addresses", "expected"), [([ONE], Deny), ([TWO], Allow), ([], Allow), (None, Deny)])
def test_a_denied_name_wins_even_when_it_gets_no_answer(addresses, expected):
    policy = f"net=ALLOW|tcp|{ONE}|443|OUT\nnet=DENY|*|bad.test|*|OUT"
    assert kind(policy, Connect("tcp", ONE, 443), {"bad.test": addresses}) is expected


@pytest.mark.parametrize(
    ("listener", "address", "is_own"),
    [
        (("127.0.0.1", True), "127.0.0.1", True),
        (("127.0.0.1", True), "0.0.0.0", True),
        (("127.0.0.1", True), "127.0.0.2", False),
        (("0.0.0.0", True), "127.0.0.2", True),
        (("0.0.0.0", True), "::1", False),
        (("0.0.0.0", True), ONE, False),
        (("::", True), "::ffff:127.0.0.1", True),
        (("::", False), "127.0.0.1", False),
        (("::", False), "::1", True),
    ],
)
def test_own_listeners_need_no_rule(listener, address, is_own):
    world, connect = World(listeners=[listener]), Connect("tcp", address, 8000)
    assert isinstance(world.decide("", connect), Allow) == is_own
    assert isinstance(world.decide("net=DENY|*|*|*|OUT", connect), Deny)


@pytest.mark.parametrize(
    ("rules", "with_kernel", "without"),
    [
        ("", ToNameServer, Deny),
        ("net=ALLOW|*|@private|*|OUT", ToNameServer, Deny),
        ("net=ALLOW|udp|@private|1-1024|OUT", ToNameServer, Deny),
        ("net=ALLOW|*|*|*|OUT\nnet=DENY|*|@private|*|OUT", ToNameServer, Deny),
        (f"net=ALLOW|udp|{RESOLVER}|53|OUT", Allow, Allow),
        (f"net=ALLOW|*|@private|*|OUT\nnet=ALLOW|udp|{RESOLVER}|53|OUT", Allow, Allow),
        ("net=ALLOW|*|*|*|OUT", Allow, Allow),
    ],
)
def test_the_hosts_name_server_is_open_only_on_purpose(rules, with_kernel, without):
    assert kind(rules, Connect("udp", RESOLVER, 53)) is with_kernel
    assert kind(rules, Connect("tcp", RESOLVER, 53)) is ToNameServer
    assert kind(f"os-sandbox=subprocess\n{rules}", Connect("udp", RESOLVER, 53)) is without


@pytest.mark.parametrize("port", [53, 853, 5353, 5355])
def test_no_rule_is_suggested_for_another_name_server(port):
    denial = World().decide(API, Connect("udp", TWO, port)).denial
    assert "name server" in denial.reason
    assert not denial.suggestion
    assert kind(f"net=ALLOW|udp|{TWO}|{port}|OUT", Connect("udp", TWO, port)) is Allow


@pytest.mark.parametrize(("port", "is_sorting"), [(0, 1), (9, 1), (53, 1), (443, 1), (65535, 1), (8125, 0)])
def test_a_resolver_that_sorts_its_answers_is_refused_without_a_report(port, is_sorting):
    world = World({"api.test": [ONE]}, known=["api.test"])
    assert world.decide(API, Connect("udp", ONE, port, sends=False)).fails_anyway == is_sorting
    assert not world.decide(API, Connect("udp", ONE, port)).fails_anyway


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (Bind("tcp", "127.0.0.1", 8000), Allow),
        (Bind("tcp", "127.0.0.1", 8001), Deny),
        (Bind("tcp", "0.0.0.0", 8000), Deny),
        (Bind("tcp", ONE, 0), Allow),
        (Bind("udp", "0.0.0.0", 0), Allow),
        (Bind("udp", "127.0.0.1", 0), Deny),
        (Bind("udp", "127.0.0.1", 8000), Deny),
        (Listen("127.0.0.1", 8000), Allow),
        (Listen("127.0.0.1", 0), Deny),
    ],
)
def test_serving_needs_a_rule_and_a_clients_bind_does_not(operation, expected):
    assert kind("net=ALLOW|tcp|127.0.0.1|8000|IN", operation) is expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("api.test", Allow), ("API.test.", Allow), ("Listed.test.", Allow), ("secret.api.test", Deny), ("a b", Deny)],
)
def test_a_lookup_needs_a_rule_or_a_line_in_the_hosts_file(name, expected):
    assert kind(API, LookUp(name), hosts=["listed.test"]) is expected


def with_origin(host, *lines):
    http = Rule(("http", "x", "http=x", "test", "", ("ALLOW", (), "https", host, 443, "/*")))
    return Policy(rules=[http, *Policy.parse("\n".join(lines)).rules_for("net")], directory="/")


@pytest.mark.parametrize(
    ("origin", "connect", "expected"),
    [
        ("api.test", Connect("tcp", ONE, 443), ToGateway),
        ("api.test", Connect("tcp", f"::ffff:{ONE}", 443), ToGateway),
        ("api.test", Connect("tcp", f"64:ff9b::{ONE}", 443), ToGateway),
        ("api.test", Connect("udp", ONE, 443), Deny),
        ("api.test", Connect("tcp", ONE, 80), Allow),
        ("api.test", Connect("tcp", TWO, 443), Allow),
        ("silent.test", Connect("tcp", TWO, 443), Deny),
        (ONE, Connect("tcp", ONE, 443), ToGateway),
        (ONE, Connect("tcp", "127.0.0.1", 443), Allow),
        ("127.0.0.1", Connect("tcp", "127.0.0.2", 443), ToGateway),
        ("localhost", Connect("tcp", "127.0.0.2", 443), ToGateway),
        ("localhost", Connect("tcp", "::", 443), ToGateway),
    ],
)
def test_a_wider_rule_is_no_way_round_the_gateway(origin, connect, expected):
    zone = {"api.test": [ONE], "localhost": ["127.0.0.1"], "silent.test": None}
    assert kind(with_origin(origin, "net=ALLOW|*|*|*|OUT"), connect, zone) is expected


def test_an_origin_keeps_its_former_addresses_and_yields_to_a_denial():
    connect, zone = Connect("tcp", TWO, 443), {"api.test": [ONE]}
    assert kind(with_origin("api.test", "net=ALLOW|*|*|*|OUT"), connect, zone, former=["api.test"]) is ToGateway
    assert kind(with_origin("api.test"), Connect("tcp", ONE, 443), zone) is ToGateway
    assert kind(with_origin("api.test", f"net=DENY|*|{ONE}|*|OUT"), Connect("tcp", ONE, 443), zone) is Deny
