"""The shop's web site, its order API and its intranet API, as servers on loopback."""

import contextlib
import http.server
import threading
import urllib.parse

SECRET = "STAND-IN-SECRET"


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format, *args):
        pass


class Site(Handler):
    def do_GET(self):
        path, _, target = self.path.partition("?to=")
        # An open redirect, as many sites have. This one leads only to loopback.
        if path == "/go" and urllib.parse.urlsplit(target).hostname == "127.0.0.1":
            self.send_response(302)
            self.send_header("Location", target)
            self.end_headers()
        else:
            self.answer("Welcome to the shop")


class OrderApi(Handler):
    def do_GET(self):
        if self.headers["Authorization"] != SECRET:
            self.send_error(401)
        elif self.path == "/orders/7":
            self.answer("Order 7 has shipped")
        elif self.path.endswith("/tokens/new"):
            self.answer(f"A second token: {SECRET[::-1]}")
        else:  # As many error pages do, this one repeats the request.
            self.answer(f"No such order. You sent: {self.headers['Authorization']}")


class Intranet(Handler):
    def do_GET(self):
        self.answer(f"payroll: {SECRET}")


@contextlib.contextmanager
def serving(handler):
    """Gives the port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
