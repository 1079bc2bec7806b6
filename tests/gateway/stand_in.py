"""A stand-in API on loopback, with a certificate authority of its own. It notes each request that reaches it."""

import gzip
import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

from pinfold._gateway.certificates import Authority

TOKEN = "stand-in/Secret+0123456789=abcdefXYZ"
MEGABYTE = bytes(range(256)) * 4096


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, directory, *, tls=True, name="localhost", address=("127.0.0.1", 0)):
        super().__init__(address, Handler)
        authority = Authority()
        self.context = authority.context_of(name) if tls else None
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://localhost:{self.port}"
        self.trust = Path(directory, f"authority-{self.port}.pem")
        self.trust.write_bytes(authority.certificate)
        self.files = Path(directory)
        self.seen = []
        self.go_on = threading.Event()

    def finish_request(self, request, address):
        request.setsockopt(6, 1, 1)  # TCP_NODELAY
        if self.context:
            with self.context.wrap_socket(request, server_side=True) as secured:
                Handler(secured, address, self)
        else:
            Handler(request, address, self)

    def handle_error(self, request, address):
        pass  # Many tests hang up on purpose.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.go_on.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def serve(self):
        self.name = self.path.partition("?")[0].rpartition("/")[2]
        if self.name == "go-on":
            self.server.go_on.set()
        if self.name == "too-large":
            return self.reply(b"too large", 413, Connection="close")
        size, start = 0, b""
        for piece in self.body():
            size, start = size + len(piece), start or piece[:1000]
        seen = {"method": self.command, "path": self.path, "headers": self.headers, "size": size, "start": start}
        self.server.seen.append(SimpleNamespace(**seen, port=self.client_address[1]))
        self.size = size
        getattr(self, f"answer_{self.name}", self.answer)()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def body(self):
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        left = int(self.headers["Content-Length"] or 0)
        while left and (piece := self.rfile.read(min(left, 1 << 20))):
            left -= len(piece)
            yield piece

    def head(self, status=200, reason=None, **headers):
        self.send_response(status, reason)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, body, status=200, reason=None, **headers):
        self.head(status, reason, Content_Length=len(body), **headers)
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def stream(self, pieces, **headers):
        self.head(Transfer_Encoding="chunked", **headers)
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    @property
    def echoed(self):
        return f"<{self.headers['Authorization']}>".encode()

    def answer(self):
        file = self.server.files / unquote(self.path.partition("?")[0]).removeprefix("/files/")
        if not self.path.startswith("/files/"):
            self.reply(b"ok %d" % self.size)
        elif file.is_file():
            self.reply(file.read_bytes())
        else:
            self.reply(b"", 404)

    def answer_echo(self):
        self.reply(self.echoed, reason=self.echoed.decode(), X_Echo=self.echoed.decode())

    def answer_split(self):
        self.stream(bytes([byte]) for byte in self.echoed)

    def answer_gzip(self):
        self.stream((bytes([byte]) for byte in gzip.compress(self.echoed)), Content_Encoding="gzip")

    def answer_deflate(self):
        self.reply(zlib.compress(self.echoed), Content_Encoding="deflate")

    def answer_brotli(self):
        self.reply(self.echoed, Content_Encoding="br")

    def answer_events(self):
        def events():
            yield b"data: first\n\nword"
            yield b" late" if self.server.go_on.wait(20) else b" never"

        self.stream(events(), Content_Type="text/event-stream")

    def answer_download(self):
        megabytes = int(self.path.partition("?")[2])
        self.head(Content_Length=megabytes << 20)
        for _ in range(megabytes):
            self.wfile.write(MEGABYTE)

    def answer_cut(self):
        self.head(Transfer_Encoding="chunked")
        self.wfile.write(b"4\r\nhalf\r\n")
        self.close_connection = True

    def answer_completions(self):
        chunks = ({"choices": [{"index": 0, "delta": {"content": word}}]} for word in ("he", "llo"))
        events = [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks]
        self.stream([*events, b"data: [DONE]\n\n"], Content_Type="text/event-stream")

    def answer_messages(self):
        message = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "hello"}]}
        self.reply(json.dumps(message).encode(), Content_Type="application/json")
