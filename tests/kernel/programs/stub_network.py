"""`stub_network.py LOG ZONE COMMAND` runs COMMAND beside a name server and a server on port 7000 of every address.

The server answers with the address that was reached. A client may send it "NAME ADDRESS" to change the zone.
The name server is at 127.0.0.53 and 127.0.0.54. A key NAME@SERVER in the zone holds for one of them.
LOG gets every name that was asked for and every address that was reached.
"""

import json
import socket
import struct
import subprocess
import sys
import threading

A, AAAA = 1, 28
log, zone = open(sys.argv[1], "w", buffering=1), json.loads(sys.argv[2])


def answer(query, sock):
    labels, end = [], 12
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode("latin-1").lower())
        end += 1 + length
    name, kind = ".".join(labels), int.from_bytes(query[end + 1 : end + 3])
    log.write(f"{name}\n")
    if name == "silent.test":
        return b""
    if (local := f"{name}@{sock.getsockname()[0]}") in zone:
        name = local
    records = []
    for address in zone.get(name, []):
        if kind == (AAAA if ":" in address else A):
            packed = socket.inet_pton(socket.AF_INET6 if kind == AAAA else socket.AF_INET, address)
            records.append(struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(packed)) + packed)
    flags = 0x8180 if name in zone else 0x8183
    return query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0) + query[12 : end + 5] + b"".join(records)


def serve_datagrams(server):
    while True:
        query, client = server.recvfrom(4096)
        if reply := answer(query, server):
            server.sendto(reply, client)


def resolve_over_tcp(client):
    while size := client.recv(2, socket.MSG_WAITALL):
        if reply := answer(client.recv(int.from_bytes(size), socket.MSG_WAITALL), client):
            client.sendall(len(reply).to_bytes(2) + reply)


def greet(client):
    with client:
        reached = client.getsockname()[0].removeprefix("::ffff:")
        log.write(f"{reached}\n")
        if change := client.recv(200).decode().split():
            zone[change[0]] = change[1:]
        client.sendall(reached.encode())


def serve_streams(server, handler):
    while True:
        background(handler, server.accept()[0])


def background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], "not isolated"
for host in ("127.0.0.53", "127.0.0.54"):
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind((host, 53))
    background(serve_datagrams, datagrams)
    background(serve_streams, socket.create_server((host, 53)), resolve_over_tcp)
background(serve_streams, socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True), greet)
sys.exit(subprocess.call(sys.argv[3:]))
