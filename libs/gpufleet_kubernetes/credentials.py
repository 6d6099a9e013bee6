"""Authenticates to a cluster with a kubeconfig user's credentials.

lightkube's own runner of credential plugins refuses their v1 API, has no deadline, and quotes their output.
"""

import base64
import json
import os
import re
import ssl
import subprocess
import tempfile
from pathlib import Path

from lightkube import SingleConfig
from lightkube.config.models import User, UserExec

from gpufleet_kubernetes import fields
from gpufleet_kubernetes.fields import Object
from gpufleet_rpc.errors import FailedPreconditionError, quoted

PLUGIN_SECONDS = 12.0


def authenticate(config: SingleConfig, user: User, tls: ssl.SSLContext) -> dict[str, str]:
    """The headers to send. A plugin's certificate goes into `tls`."""
    token: object = user.token
    if user.token_file:
        path = Path(config.abs_file(user.token_file))
        try:
            token = path.read_text(errors="replace")
        except OSError as error:
            raise FailedPreconditionError(f"Cannot read the token file {path}: {error.strerror}.") from None
    elif user.exec and not token:
        status = _run(user.exec, config)
        token = status.get("token")
        if "clientCertificateData" in status:
            _load_certificate(status, tls)
    elif user.username and user.password:
        return {
            "Authorization": f"Basic {base64.b64encode(f'{user.username}:{user.password}'.encode()).decode()}"
        }
    elif user.auth_provider:
        raise FailedPreconditionError(
            "The kubeconfig's user has an `auth-provider`, which is not supported. Use an `exec` plugin."
        )
    if not token:
        return {}
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token.strip()):
        raise FailedPreconditionError("The cluster's token has characters that no token has.")
    return {"Authorization": f"Bearer {token.strip()}"}


def _run(plugin: UserExec, config: SingleConfig) -> Object:
    request = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": {"interactive": False}}
    variables = {variable.name: variable.value for variable in plugin.env or ()}
    command = str(config.abs_file(plugin.command)) if os.sep in plugin.command else plugin.command
    try:
        done = subprocess.run(
            [command, *(plugin.args or ())],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=PLUGIN_SECONDS,
            check=True,
        )
        status = fields.section(json.loads(done.stdout), "status")
        if not status.keys() & {"token", "clientCertificateData"}:
            raise ValueError
        return status
    except OSError as error:
        failure = f"cannot be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        failure = f"did not finish in {PLUGIN_SECONDS:g} s"
    except subprocess.CalledProcessError as error:
        failure = f"exited with status {error.returncode}"
    except ValueError:
        failure = "printed no credential"
    raise FailedPreconditionError(
        f"The credential plugin {quoted(plugin.command)} {failure}. Try it as the inventory's user."
    )


def _load_certificate(status: Object, tls: ssl.SSLContext) -> None:
    with tempfile.NamedTemporaryFile("w") as file:
        print(status["clientCertificateData"], status.get("clientKeyData"), sep="\n", file=file, flush=True)
        try:
            tls.load_cert_chain(file.name, password="")
        except ssl.SSLError:
            raise FailedPreconditionError("The credential plugin's certificate is not valid PEM.") from None
