"""Verifies the identity of a host that joins by itself.

A join token says that it may join, and not who it is.
"""

import copy

from cryptography import x509

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_inventory.auth.authority import read_request
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc import errors, keys
from gpufleet_rpc.addresses import TcpAddress


def read_request_for(address: TcpAddress, text: str) -> tuple[str, str]:
    """The shim's id and its public key, if the holder of that key asked for this address."""
    shim_id, public_key = read_request(text)
    try:
        extensions = x509.load_pem_x509_csr(text.encode()).extensions
        if keys.place(address) in extensions.get_extension_for_class(x509.SubjectAlternativeName).value:
            return shim_id, public_key
    except (ValueError, x509.ExtensionNotFound, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        pass
    raise errors.InvalidArgumentError(
        f"The certificate request is not one that `gpufleet join auto {address}` makes."
    )


def own_instance(cache: InstanceCache, address: TcpAddress, shim_id: str, public_key: str) -> Instance | None:
    """A copy of the instance that this shim is already. Anyone can claim a name, an address or an id."""
    known = cache.with_shim(shim_id)
    if known and known.certificate.public_key != public_key:
        raise errors.PermissionDeniedError(
            f"This shim has the id of {known.name}, and not a key that it has joined with. "
            f"If it is that host, have an admin run `gpufleet host rm {known.name}`."
        )
    # A new /etc/machine-id changes the id and not the key. A clone has the key too, at another address.
    there = cache.at_address(str(address))
    return copy.deepcopy(known or (there if there and there.certificate.public_key == public_key else None))


def predecessor(cache: InstanceCache, address: TcpAddress, name: str) -> Instance | None:
    """The instance that a new shim seems to have been, before it lost its key with its state folder."""
    there = cache.at_address(str(address))
    return there if there and name in (there.name, there.info.hostname) else None
