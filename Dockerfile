# One image for the inventory, the gateway, the shim and the CLI. See docs/deployment.md.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/gpufleet
RUN /opt/gpufleet/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/gpufleet gpufleet
# A new volume takes this folder's owner and mode.
RUN install --directory --owner 10001 --group 10001 --mode 700 /var/lib/gpufleet
COPY --from=build /opt/gpufleet /opt/gpufleet
# Whatever the umask of the clone, the image's user must be able to read these.
COPY --chown=10001:10001 deploy/image/ /opt/gpufleet/
ENV PATH=/opt/gpufleet/bin:$PATH GPUFLEET_STATE_DIR=/var/lib/gpufleet
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENTRYPOINT ["gpufleet"]
CMD ["--help"]
