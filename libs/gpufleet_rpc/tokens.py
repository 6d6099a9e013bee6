import hashlib
import os


def new_secret() -> str:
    return f"gpufleet_{os.urandom(24).hex()}"


def sha256(secret: str) -> str:
    """A secret is long and random, so a fast hash keeps it as safe as a slow one would."""
    return hashlib.sha256(secret.strip().encode()).hexdigest()
