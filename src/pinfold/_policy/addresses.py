"""Host names, ports, IP addresses as numbers, and the ranges behind `@public`, `@private` and `@loopback`.

Both versions lie on one line: IPv4 from 0, IPv6 from `V6`. An IPv4-mapped address is its IPv4 address.
"""

import _socket

# Inclusive (first, last) pairs.
Ranges = tuple[tuple[int, int], ...]

V6 = 1 << 128
_LOW_32 = 0xFFFF_FFFF
_MAPPED = V6 + (0xFFFF << 32)


def _strict(text: str) -> int | None:
    try:
        if ":" in text:
            return V6 + int.from_bytes(_socket.inet_pton(_socket.AF_INET6, text))
        return int.from_bytes(_socket.inet_pton(_socket.AF_INET, text))
    except (OSError, ValueError):
        return None


def parse_address(text: str) -> int | None:
    """Any spelling that the C library takes for an address, such as `127.1`, `0x7f000001` or `fe80::1%eth0`."""
    number = _strict(text.partition("%")[0] if ":" in text else text)
    if number is None and text.isascii() and text.replace(".", "").isalnum():
        try:
            return int.from_bytes(_socket.inet_aton(text))
        except OSError:
            return None
    return number & _LOW_32 if number is not None and number >> 32 == _MAPPED >> 32 else number


def parse_range(text: str) -> tuple[int, int] | None:
    """An address or a CIDR range, in the usual spelling only: `010.0.0.1` means two things to two readers."""
    address, slash, prefix = text.partition("/")
    number = _strict(address)
    if number is None or (slash and not (prefix.isascii() and prefix.isdigit() and len(prefix) <= 3)):
        return None
    free_bits = (128 if number >= V6 else 32) - int(prefix) if slash else 0
    if free_bits < 0:
        return None
    first = number >> free_bits << free_bits
    if free_bits <= 32 and first >> 32 == _MAPPED >> 32:
        first &= _LOW_32
    return first, first + (1 << free_bits) - 1


def format_address(number: int) -> str:
    if number >= V6:
        return _socket.inet_ntop(_socket.AF_INET6, (number - V6).to_bytes(16))
    return _socket.inet_ntop(_socket.AF_INET, number.to_bytes(4))


def contains(ranges: Ranges, number: int) -> bool:
    for first, last in ranges:
        if first <= number <= last:
            return True
    return False


def without(ranges: Ranges, holes: Ranges) -> Ranges:
    result = []
    ordered_holes = sorted(holes)
    for first, last in ranges:
        for hole_first, hole_last in ordered_holes:
            if hole_last >= first and hole_first <= last:
                if hole_first > first:
                    result.append((first, hole_first - 1))
                first = hole_last + 1
        if first <= last:
            result.append((first, last))
    return tuple(result)


def common(ranges: Ranges, others: Ranges) -> Ranges:
    """What both hold, in the order of `ranges`. Those of `others` that touch are joined."""
    return without(ranges, without(ranges, others))


def _ranges(*texts: str) -> Ranges:
    return tuple(filter(None, map(parse_range, texts)))


EVERYTHING = _ranges("0.0.0.0/0", "::/0")
LOOPBACK = _ranges("127.0.0.0/8", "::1")
LOCALHOST = _ranges("127.0.0.1", "::1")
PRIVATE = _ranges("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")

# IANA's special-purpose registries, and multicast.
_SPECIAL = _ranges(
    *("0.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24"),
    *("198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
    *("2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"),
)
PUBLIC_V4 = without(EVERYTHING[:1], _SPECIAL + PRIVATE + LOOPBACK)
PUBLIC_V6 = without(_ranges("2000::/3"), _SPECIAL)
# An IPv6-only host reaches public IPv4 through NAT64. The tunnels 6to4 and Teredo never count as public.
_NAT64 = _ranges("64:ff9b::/96")[0][0]
PUBLIC = PUBLIC_V4 + PUBLIC_V6 + tuple((_NAT64 + first, _NAT64 + last) for first, last in PUBLIC_V4)

# Where clouds hand a machine its credentials and settings. Only a rule that names one of these opens it.
METADATA = _ranges(
    *("169.254.169.254", "169.254.169.252"),  # Nearly every cloud; Google's Kubernetes.
    *("fd00:ec2::254", "169.254.170.2", "169.254.170.23", "fd00:ec2::23"),  # AWS: machines, containers and pods.
    *("168.63.129.16", "fd20:ce::254", "100.100.100.200", "169.254.0.23"),  # Azure, Google, Alibaba, Tencent.
    *("192.0.0.192", "fd00:c1::a9fe:a9fe", "169.254.42.42", "fd00:42::42"),  # Oracle, Scaleway.
    "fd00:a9fe:a9fe::1",  # Akamai.
)
METADATA_NAMES = (
    *("metadata", "metadata.google.internal", "metadata.goog", "metadata.tencentyun.com"),
    *("instance-data", "instance-data.ec2.internal"),
)

_ENDS_IN_V4 = _ranges("64:ff9b::/96", "64:ff9b:1::/48", "::/96", "::ffff:0:0:0/96")
_SIX_TO_FOUR = _ranges("2002::/16")
_TEREDO = _ranges("2001::/32")
EMBEDDING = without(_ENDS_IN_V4, ((V6, V6 + 1),)) + _SIX_TO_FOUR + _TEREDO


def embedded(number: int) -> tuple[int, ...]:
    """The IPv4 addresses to which a translator or tunnel would carry packets for this address."""
    if number <= V6 + 1:
        return ()
    if contains(_ENDS_IN_V4, number):
        return (number & _LOW_32,)
    if contains(_SIX_TO_FOUR, number):
        return (number >> 80 & _LOW_32,)
    if contains(_TEREDO, number):
        return number >> 64 & _LOW_32, ~number & _LOW_32
    return ()


def is_metadata(number: int) -> bool:
    return any((form, form) in METADATA for form in (number, *embedded(number)))


def destination(number: int) -> int:
    """Where a connection really goes: to the kernel, `0.0.0.0` and `::` mean loopback."""
    return {0: LOCALHOST[0][0], V6: LOCALHOST[1][0]}.get(number, number)


def is_loopback(address: str) -> bool:
    number = parse_address(address)
    return number is not None and contains(LOOPBACK, destination(number))


PROTOCOLS = ("tcp", "udp")
ALL_PORTS = ((0, 65535),)
GROUPS = {
    "*": EVERYTHING,
    "@public": PUBLIC,
    "@private": PRIVATE,
    "@loopback": LOOPBACK,
    "localhost": LOCALHOST,
}


def normal_name(name: str) -> str | None:
    """A host name as DNS compares it, or None if it is not one."""
    if not name.isascii():
        try:
            name = name.encode("idna").decode()
        except UnicodeError:
            return None
    name = name.lower().removesuffix(".")
    labels = name.replace("-", "a").replace("_", "a").split(".")
    is_name = len(name) <= 253 and all(map(str.isalnum, labels)) and not labels[-1].isdigit()
    return name if is_name and parse_address(name) is None else None


def format_ports(ports: Ranges) -> str:
    if ports == ALL_PORTS:
        return "*"
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ports)
