"""Creates and loads private keys, and makes certificate signing requests.

Importing this costs memory, so a running shim never does.
"""

from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from gpufleet_rpc import state_files
from gpufleet_rpc.addresses import TcpAddress
from gpufleet_rpc.errors import FailedPreconditionError

PEM = serialization.Encoding.PEM


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def load_or_make(path: Path) -> ec.EllipticCurvePrivateKey:
    data = state_files.read_or_make(path, lambda: private_pem(new_key()))
    try:
        key = serialization.load_pem_private_key(data, password=None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FailedPreconditionError(f"The key {path} is damaged. Restore it from a backup.")
    return key


def subject(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def place(address: TcpAddress) -> x509.GeneralName:
    return x509.UniformResourceIdentifier(f"gpufleet://{address}")


def certificate_request(
    key: ec.EllipticCurvePrivateKey, common_name: str, address: TcpAddress | None = None
) -> str:
    request = x509.CertificateSigningRequestBuilder(subject(common_name))
    if address:
        request = request.add_extension(x509.SubjectAlternativeName([place(address)]), critical=False)
    return request.sign(key, hashes.SHA256()).public_bytes(PEM).decode()
