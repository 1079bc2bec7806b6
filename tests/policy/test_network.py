"""Pure decisions only: nothing here makes a socket or looks up a name."""

import ipaddress
import random

import pytest

from pinfold import Policy
from pinfold._policy import addresses

PUBLIC = "93.184.216.34"


def policy(*rules):
    return Policy.parse("\n".join(f"net={rule}" for rule in rules))


def reaches(host, address, names=()):
    return policy(f"ALLOW|tcp|{host}|80|OUT").deny_connect("tcp", address, 80, names) is None


def spellings(address):
    number = int(ipaddress.IPv4Address(address))
    parts = address.split(".")
    yield from (address, f"::ffff:{address}", f"0:0:0:0:0:FFFF:{number >> 16:x}:{number & 0xFFFF:x}")
    yield from (
        str(number),
        hex(number),
        ".".join(f"0{int(part):o}" for part in parts),
        f"{parts[0]}.{number & 0xFFFFFF}",
    )


def embeddings(address):
    number = int(ipaddress.IPv4Address(address))
    yield from (f"{prefix}{address}" for prefix in ("64:ff9b::", "64:ff9b:1::", "::", "::ffff:0:"))
    yield str(ipaddress.IPv6Address(0x2002 << 112 | number << 80 | 1))
    yield str(ipaddress.IPv6Address(0x20010000 << 96 | 0x5DB8D822 << 64 | number ^ 0xFFFFFFFF))


def sample_addresses():
    """Both sides of each edge of our ranges and of the standard library's, and random ones."""
    generator = random.Random(0)
    for kind, bits, offset in ((ipaddress.IPv4Address, 32, 0), (ipaddress.IPv6Address, 128, addresses.V6)):
        edges = [edge - offset for span in addresses.PUBLIC for edge in span]
        edges += [int(network[end]) for network in kind._constants._private_networks for end in (0, -1)]
        numbers = [edge + step for edge in edges for step in (-1, 0, 1)] + [
            generator.getrandbits(bits) for _ in range(3000)
        ]
        yield from (kind(number) for number in numbers if 0 <= number < 1 << bits)


def test_public_agrees_with_ipaddress():
    public = policy("ALLOW|tcp|@public|80|OUT")
    # Anycast and tunnel ranges, which CPython versions disagree on and we leave out.
    stricter = [
        ipaddress.ip_network(text) for text in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")
    ]
    for address in sample_addresses():
        meant = getattr(address, "ipv4_mapped", None) or address
        if address in ipaddress.ip_network("64:ff9b::/96"):
            meant = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
        expected = meant.is_global and not meant.is_multicast and not any(meant in network for network in stricter)
        expected = expected and (meant.version == 4 or meant in ipaddress.ip_network("2000::/3"))
        assert (public.deny_connect("tcp", str(address), 80) is None) == expected, address


def test_ranges_agree_with_ipaddress():
    generator = random.Random(1)
    for _ in range(400):
        kind, bits = generator.choice([(ipaddress.IPv4Address, 32), (ipaddress.IPv6Address, 128)])
        text = f"{kind(generator.getrandbits(bits))}/{generator.randint(0, bits)}"
        network = ipaddress.ip_network(text, strict=False)
        for number in (int(network[0]) - 1, int(network[0]), int(network[-1]), int(network[-1]) + 1):
            if 0 < number < 1 << bits:
                assert reaches(text, str(kind(number))) == (kind(number) in network), (text, number)


def test_embedded_addresses_agree_with_ipaddress():
    generator = random.Random(2)
    for _ in range(100):
        tunnel = ipaddress.IPv6Address(0x2002 << 112 | generator.getrandbits(112))
        teredo = ipaddress.IPv6Address(0x20010000 << 96 | generator.getrandbits(96))
        assert addresses.embedded(addresses.parse_address(str(tunnel))) == (int(tunnel.sixtofour),)
        assert addresses.embedded(addresses.parse_address(str(teredo))) == tuple(map(int, teredo.teredo))


@pytest.mark.parametrize("address", ["127.0.0.1", "10.1.2.3", "169.254.1.1", "100.64.0.1", "192.168.0.1"])
def test_an_internal_address_is_not_public_and_stays_denied_in_any_form(address):
    denying = policy("ALLOW|*|*|*|OUT", f"DENY|*|{address}|*|OUT")
    for form in (*spellings(address), *embeddings(address)):
        assert not reaches("@public", form), form
        assert not reaches("*.example.com", form, ["a.example.com"]), form
        assert denying.deny_connect("tcp", form, 80).rule, form
    assert all(reaches(address, form) for form in spellings(address))
    assert not any(reaches(address, form) for form in embeddings(address))


def test_a_public_address_is_public_in_any_spelling_and_through_nat64():
    assert all(reaches("@public", form) for form in (*spellings(PUBLIC), f"64:ff9b::{PUBLIC}"))


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "::ffff:0.0.0.0", "0"])
def test_connecting_to_the_unspecified_address_means_loopback(address):
    assert reaches("@loopback", address)
    assert not reaches("@public", address)
    assert policy("ALLOW|*|*|*|OUT", "DENY|*|@loopback|*|OUT").deny_connect("tcp", address, 80)


def test_scope_ids_mapped_ranges_and_families():
    assert reaches("fe80::/10", "fe80::1%eth0")
    assert policy("ALLOW|*|*|*|OUT", "DENY|*|fe80::1|*|OUT").deny_connect("tcp", "fe80::1%2", 80)
    assert reaches("::ffff:10.0.0.0/104", "10.9.9.9")
    assert not reaches("::/0", "::ffff:10.0.0.1")
    assert not reaches("0.0.0.0/0", "::1")


@pytest.mark.parametrize(
    "address", ["", "example.com", "1.2.3.4 x", "1.2.3.4\0", "1.2.3.4%1", "\u0661.2.3.4", "\ud800"]
)
def test_what_is_not_an_address_is_denied(address):
    assert not reaches("*", address)


def test_private_is_narrow_in_allow_and_wide_in_deny():
    assert reaches("@private", "10.0.0.1") and reaches("@private", "fd00::1")
    assert not reaches("@private", "169.254.1.1") and not reaches("@private", "127.0.0.1")
    denying = policy("ALLOW|*|*|*|OUT", "DENY|*|@private|*|OUT")
    denied = [
        a for a in ("10.0.0.1", "169.254.1.1", "100.64.0.1", "127.0.0.1", PUBLIC) if denying.deny_connect("tcp", a, 1)
    ]
    assert denied == ["10.0.0.1", "169.254.1.1", "100.64.0.1"]


def test_names():
    assert reaches("db.internal", "10.0.0.1", ["DB.Internal."])
    assert not reaches("db.internal", "10.0.0.1")
    assert reaches("bücher.example", PUBLIC, ["xn--bcher-kva.example"])
    assert reaches("*.example.com", PUBLIC, ["a.b.example.com"])
    for name in ("example.com", "badexample.com", "example.com.other.test", "other.test\0.example.com"):
        assert not reaches("*.example.com", PUBLIC, [name])
    assert reaches("localhost", "::1") and not reaches("localhost", PUBLIC, ["localhost"])
    assert policy("ALLOW|tcp|a.test|80|OUT", "DENY|*|@private|*|OUT").deny_connect("tcp", "10.0.0.1", 80, ["a.test"])
    assert policy("ALLOW|tcp|*|80|OUT", "DENY|*|*.test|*|OUT").deny_connect("tcp", "10.0.0.1", 80, ["a.test"])


def test_protocol_ports_and_direction():
    rules = policy("ALLOW|tcp|127.0.0.1|80,8000-8100|OUT", "DENY|*|*|8050|*")
    assert [p for p in (79, 80, 7999, 8000, 8050, 8100, 8101) if not rules.deny_connect("tcp", "127.0.0.1", p)] == [
        80,
        8000,
        8100,
    ]
    assert rules.deny_connect("udp", "127.0.0.1", 80) and rules.deny_listen("tcp", "127.0.0.1", 80)
    assert not rules.allows_udp and policy("ALLOW|*|127.0.0.1|1|IN").allows_udp


def test_listening():
    local = policy("ALLOW|tcp|127.0.0.1|0|IN")
    assert local.deny_listen("tcp", "127.0.0.1", 0) is None
    assert local.deny_listen("tcp", "127.0.0.1", 8000) and local.deny_listen("tcp", "0.0.0.0", 0)
    assert policy("ALLOW|tcp|0.0.0.0|80|IN").deny_listen("tcp", "127.0.0.1", 80) is None
    fenced = policy("ALLOW|tcp|*|80|IN", "DENY|tcp|10.0.0.0/8|*|IN")
    assert fenced.deny_listen("tcp", "127.0.0.1", 80) is None
    assert fenced.deny_listen("tcp", "0.0.0.0", 80) and fenced.deny_listen("tcp", "::", 80)


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ([], False),
        (["ALLOW|tcp|a.example.com|443|OUT"], True),
        (["ALLOW|tcp|*.example.com|443|OUT"], True),
        (["ALLOW|tcp|example.com|443|OUT"], False),
        (["ALLOW|tcp|@public|443|OUT"], True),
        (["ALLOW|tcp|0.0.0.0/0|443|OUT"], True),
        (["ALLOW|tcp|0.0.0.0/1|443|OUT", "ALLOW|tcp|@private|*|OUT", "ALLOW|tcp|*|80|IN"], False),
        (["DENY|tcp|a.example.com|80|OUT"], False),
        (["ALLOW|tcp|*|443|OUT", "DENY|tcp|a.example.com|80|OUT"], True),
        (["ALLOW|tcp|*|443|OUT", "DENY|tcp|*.example.com|*|OUT"], False),
        (["ALLOW|tcp|*|443|OUT", "DENY|*|@public|*|OUT"], False),
    ],
)
def test_a_name_is_looked_up_only_if_it_could_be_reached(rules, allowed):
    assert (policy(*rules).deny_lookup("a.example.com") is None) is allowed


def test_host_names():
    rules = policy("ALLOW|tcp|a.test|1|OUT", "ALLOW|tcp|b.test|2|OUT", "ALLOW|tcp|*.test|1|OUT", "DENY|*|c.test|*|*")
    assert rules.host_names("tcp", 1, "OUT", "ALLOW") == ("a.test",)
    assert rules.host_names("udp", 1, "IN", "DENY") == ("c.test",)


@pytest.mark.parametrize(
    ("address", "names"), [("::ffff:10.0.0.1", []), ("fe80::1%lo", []), ("0.0.0.0", []), (PUBLIC, ["a.test"])]
)
def test_the_suggested_line_allows_the_access(address, names):
    suggestion = policy().deny_connect("udp", address, 53, names).suggestion
    assert Policy.parse(suggestion).deny_connect("udp", address, 53, names) is None


@pytest.mark.parametrize(
    "address", ["169.254.169.254", "168.63.129.16", "fd00:ec2::254", "100.100.100.200", "64:ff9b::a83f:8110"]
)
def test_a_metadata_service_needs_a_rule_that_names_it(address):
    wide = ("*", "@public", "@private", "0.0.0.0/0", "::/0", "169.254.0.0/16", "*.example.com", "api.example.com")
    text = "".join(f"net=ALLOW|*|{host}|*|OUT\n" for host in wide)
    denial = Policy.parse(text).deny_connect("tcp", address, 80, ["api.example.com"])
    assert "metadata" in denial.reason and denial.suggestion == f"net=ALLOW|tcp|{address}|80|OUT"
    assert Policy.parse(text + denial.suggestion).deny_connect("tcp", address, 80) is None


def test_a_metadata_service_may_be_named_by_its_own_name():
    policy = Policy.parse("net=ALLOW|tcp|metadata.google.internal|80|OUT")
    assert policy.deny_connect("tcp", "169.254.169.254", 80, ["metadata.google.internal"]) is None
    assert Policy.parse("net=ALLOW|*|*|*|OUT").deny_connect("tcp", "::ffff:169.254.169.254", 80)
