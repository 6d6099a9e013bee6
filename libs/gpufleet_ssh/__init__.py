"""Connects to hosts over SSH, and installs shims on them."""

import warnings

# asyncssh loads ciphers that cryptography warns about, on the stderr of whoever imports it.
warnings.filterwarnings("ignore", module=r"asyncssh\.")
