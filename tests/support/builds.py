"""Services that are built, and a caller of a shim that sends their contexts."""

import contextlib
import itertools
import subprocess
import sys
import textwrap

import pytest

from gpufleet._project_files import ProjectFiles
from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.build_pb2 import Build, BuildContext
from gpufleet.common.v1.upload_transfer_pb2 import UploadPiece
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet.shim.v1.upload_service_pb2 import SendUploadRequest
from gpufleet.shim.v1.upload_service_pb2_grpc import UploadServiceStub
from gpufleet_files import sending
from tests.support.containers import ProgressLog, project, service
from tests.support.docker import UNPACKED
from tests.support.waiting import until

# As in the fixture `tools`. Docker 26 has an early buildx of its own.
on_every_docker = pytest.mark.parametrize("tools", ["docker", "docker-26", "docker-26+buildx"])
with_and_without_buildx = pytest.mark.parametrize("tools", ["docker", "docker-26+buildx"])

ADMIN = Requester()
ALICE, BOB = (Requester(user=User(name=name)) for name in ("alice", "bob"))


def unconnected(name="app", **fields):
    """A service that a user may run too."""
    return service(name, host={"NetworkMode": "none"}, **fields)


class Builds:
    def __init__(self, shim, engine, folder):
        self.shim, self.engine = shim, engine
        self._folders = (folder / f"context-{number}" for number in itertools.count())

    def context(self, files=None):
        (folder := next(self._folders)).mkdir()
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        return BuildContext(path=str(folder))

    def service(self, steps, name="app", image="", policy=pb.PULL_POLICY_BUILD, files=None, **settings):
        """Its Dockerfile starts from busybox, unless the steps have a FROM."""
        steps = textwrap.dedent(steps).lstrip("\n")
        usual = {"dockerfile_inline": steps if "FROM" in steps else f"FROM busybox\n{steps}"}
        build = Build(**usual | {"context": self.context(files)} | settings)
        return unconnected(name, image=image or f"built-{name}", pull_policy=policy, build=build)

    async def follow(self, *services, by=ADMIN, name="", credentials=(), **fields):
        """Yields a deploy's call with each of its messages, and sends the files that the host wants."""
        files = ProjectFiles(project(*services, name=name or by.user.name or "demo", credentials=credentials))
        call = self.shim.start_apply(files.project, requester=by, **fields)
        async for reply in call:
            yield call, reply.progress
            if reply.progress.HasField("wanted_upload") and not fields.get("validate_only"):
                await self._send(files.source_of(reply.progress.wanted_upload.upload).snapshot, by)

    async def deploy(self, *services, **options):
        return ProgressLog([progress async for _, progress in self.follow(*services, **options)])

    async def output(self, image, script, by=ADMIN):
        one = unconnected(script=script, image=image, pull_policy=pb.PULL_POLICY_NEVER)
        return (await self.shim.run(one, requester=by)).output().decode()

    def tags(self):
        listed = self.engine.api("GET", "/images/json")
        tags = {tag: image["Id"] for image in listed for tag in image["RepoTags"] or ()}
        return {tag: image for tag, image in tags.items() if tag not in ("<none>:<none>", "busybox:latest")}

    async def _send(self, snapshot, requester):
        call, manifest = UploadServiceStub(self.shim.channel).SendUpload(), snapshot.manifest
        opening = UploadPiece(upload_id=manifest.id, manifest_bytes=len(manifest.data))
        await call.write(SendUploadRequest(piece=opening, requester=requester))
        while not (answer := (await call.read()).answer).done:
            wanted = () if answer.wants_manifest else sending.wanted_of(manifest, answer.wanted_blocks)
            for data in sending.pieces([manifest.data] if answer.wants_manifest else snapshot.read(wanted)):
                await call.write(SendUploadRequest(piece=UploadPiece(data=data)))
        await call.done_writing()


# Serves an archive, and is otherwise a registry that wants a login and has no image.
_SERVER = """
import http.server, sys

class Handler(http.server.BaseHTTPRequestHandler):
    # The engine tries TLS first, and then only a status line tells it that this is HTTP.
    default_request_version = "HTTP/1.0"

    def do_GET(self):
        body = open(sys.argv[1], "rb").read() if self.path == "/context.tar" else b""
        login = self.headers["Authorization"]
        print(login, flush=True)
        self.send_response(200 if body else 404 if login else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@contextlib.contextmanager
def server_beside(engine, archive):
    """Yields its address in the engine's own network, and a file of the logins that it was sent."""
    subprocess.run(
        [*engine.in_network(), next(UNPACKED.glob("**/bin/busybox")), "ifconfig", "lo", "up"], check=True
    )
    log = archive.with_suffix(".log")
    with log.open("w") as output:
        command = [*engine.in_network(), sys.executable, "-c", _SERVER, archive]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
    try:
        yield f"127.0.0.1:{until(log.read_text).strip()}", log
    finally:
        process.kill()
        process.wait()
