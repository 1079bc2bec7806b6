"""For each resolver, prints an IPv4 address of each name, or "-"."""

import asyncio
import socket
import sys

import aiodns
import dns.asyncresolver
import dns.resolver


async def glibc(name):
    return socket.getaddrinfo(name, 7000, socket.AF_INET)[0][4][0]


async def c_ares(name):
    nodes = (await aiodns.DNSResolver().getaddrinfo(name, port=7000)).nodes
    return next(node.addr[0].decode() for node in nodes if node.family == socket.AF_INET)


async def dnspython(name):
    return dns.resolver.resolve(name)[0].address


async def dnspython_over_tcp(name):
    return dns.resolver.resolve(name, tcp=True)[0].address


async def dnspython_with_asyncio(name):
    return (await dns.asyncresolver.resolve(name))[0].address


async def main():
    for resolver in (glibc, c_ares, dnspython, dnspython_over_tcp, dnspython_with_asyncio):
        for name in sys.argv[1:]:
            try:
                print(await resolver(name))
            except (socket.gaierror, aiodns.error.DNSError, dns.resolver.NXDOMAIN):
                print("-")


asyncio.run(main())
