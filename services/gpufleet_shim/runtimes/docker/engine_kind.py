"""Tells Podman from Docker, whose API it imitates."""

from gpufleet_docker.engine import Engine


async def is_podman(engine: Engine) -> bool:
    components = (await engine.call("GET", "/version")).get("Components") or ()
    return any("Podman" in component.get("Name", "") for component in components)
