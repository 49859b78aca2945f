"""TLS for a dashboard that others reach, with a key that only its process ever holds."""

import ctypes
import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_VALID = datetime.timedelta(days=365)
_CLOCK_ERROR = datetime.timedelta(days=1)
_MFD_CLOEXEC = 1


def self_signed(host: str) -> tuple[ssl.SSLContext, str]:
    """A server's context, and its certificate's SHA-256 fingerprint."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "mpiscope dashboard")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_ERROR)
        .not_valid_after(now + _VALID)
        .add_extension(x509.SubjectAlternativeName([_name_of(host)]), critical=False)
        # A viewer who installs it must not come to trust it for other servers.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # The ssl module reads keys only from files. This one is on no disk.
    # Not os.memfd_create, which conda-forge's builds of Python may lack.
    descriptor = ctypes.CDLL(None).memfd_create(b"mpiscope-key", _MFD_CLOEXEC)
    with open(descriptor, "wb", buffering=0) as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
        file.write(certificate.public_bytes(pem))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context, certificate.fingerprint(hashes.SHA256()).hex()


def _name_of(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
