"""The gateway: a process that holds the secrets of one sandbox, and judges its HTTP requests.

    program ──TLS── gateway ──TLS── server

The supervisor leads each connection for an origin with an `http` or `secret` rule to the gateway, and also makes the
connection to the server. The gateway gets both as descriptors. It reads hostile bytes, so once it has started it can
make no socket, start no process, and open no file but the host's certificates.

    main, confinement     the process: its start, its loop, and how it gives up its rights
    connection, stream    the two sockets of one connection, their TLS and their time limits
    certificates          the certificate authority of this sandbox
    relay                 HTTP on one connection, without I/O
    requests              which requests are well-formed, and what is sent on in their place
    secrets, bodies       putting a secret into headers, and taking it out of responses

No byte of a request's head is passed on as it came. It is parsed, judged and written anew, so the server reads the
request that was judged.
"""
