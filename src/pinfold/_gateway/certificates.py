"""The certificate authority of one sandbox, and the host's trust. The keys exist only in this process's memory."""

import datetime
import ipaddress
import os
import re
import ssl
from collections.abc import Callable, Iterable

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pinfold._os.linux.raw import syscall
from pinfold._policy.addresses import parse_address
from pinfold._policy.language.http_rules import normal_host

_MAX_CACHED = 256
_MFD_CLOEXEC = 1
_VALID_FOR = datetime.timedelta(days=3650)  # As long as any sandbox runs.
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_USAGES = """digital_signature content_commitment key_encipherment data_encipherment key_agreement key_cert_sign
    crl_sign encipher_only decipher_only""".split()


def host_trust() -> ssl.SSLContext:
    """What plain Python on this host would trust, `SSL_CERT_FILE` and `SSL_CERT_DIR` included."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def certificates_in(paths: Iterable[str]) -> list[bytes]:
    """Only the certificates: such a file may hold a private key too."""
    found = []
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            found += _CERTIFICATE.findall(file.read())
    return list(dict.fromkeys(found))


class Authority:
    def __init__(self) -> None:
        self._key, self._server_key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"Pinfold gateway {os.urandom(6).hex()}")
        own = (
            self._draft(self._name, self._key, "key_cert_sign", "crl_sign")
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .sign(self._key, hashes.SHA256())
        )
        self.certificate = own.public_bytes(serialization.Encoding.PEM)
        self._contexts: dict[str, ssl.SSLContext] = {}

    def context_for(self, address: str, on_name: Callable[[str], None]) -> ssl.SSLContext:
        """For one connection. It takes the certificate for the name that the client asks for, else for the address."""

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> int | None:
            host = normal_host(name) if name else address
            if host is None:
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            on_name(host)
            connection.context = self.context_of(host)
            return None

        context = _server_context()
        context.sni_callback = choose
        return context

    def context_of(self, host: str) -> ssl.SSLContext:
        """Any name gets a certificate, so that the client can be told why its request is refused."""
        if host not in self._contexts:
            if len(self._contexts) >= _MAX_CACHED:
                self._contexts.clear()
            context = _server_context()
            # `ssl` loads a key only by a path, and some builds of Python lack `os.memfd_create`.
            with open(syscall("memfd_create", b"certificate\0", _MFD_CLOEXEC), "wb", buffering=0) as file:
                file.write(self._issue(host))
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            self._contexts[host] = context
        return self._contexts[host]

    def _issue(self, host: str) -> bytes:
        name = x509.DNSName(host) if parse_address(host) is None else x509.IPAddress(ipaddress.ip_address(host))
        certificate = (
            self._draft(_named(host[:64]), self._server_key, "digital_signature")
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        key = self._server_key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return certificate.public_bytes(pem) + key

    def _draft(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *usages: str) -> x509.CertificateBuilder:
        """With the extensions that strict verification asks for, as in Python 3.13."""
        now = datetime.datetime.now(datetime.UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=1))
            .not_valid_after(now + _VALID_FOR)
            .add_extension(x509.KeyUsage(**{usage: usage in usages for usage in _USAGES}), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1", "h2"])  # The second is chosen only by a client that has nothing else.
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context
