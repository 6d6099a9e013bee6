"""Deploying some of a project's services, and learning only its name."""

import pytest

from gpufleet_compose import Outline, outline
from gpufleet_rpc.errors import FailedPreconditionError

PROJECT = """
    services:
      web: {image: a, depends_on: [api]}
      api: {image: a, links: [db], container_name: api}
      db: {image: a, volumes: [data:/data]}
      broken: {image: a, env_file: absent, profiles: [old]}
      train: {image: a, profiles: [gpu], volumes_from: [weights]}
      weights: {image: a, profiles: [gpu]}
      board: {image: a, profiles: [gpu]}
    volumes: {data: }
    """


@pytest.mark.parametrize(
    ("named", "enabled"),
    [(["api"], ["api", "db"]), (["web", "db"], ["web", "api", "db"]), (["train"], ["train", "weights"])],
)
def test_named_services_bring_their_dependencies_and_profiles(folder, named, enabled):
    project = folder.load(PROJECT, services=named).project
    assert [service.name for service in project.services] == enabled
    assert sorted([*enabled, *project.disabled_services]) == sorted(outline(environment={}).services)
    assert len(project.volumes) == ("db" in enabled)


def test_scale_replaces_the_files_number(folder):
    project = folder.load(PROJECT, scale={"web": 3, "db": 0}).project
    assert [service.replicas for service in project.services] == [[1, 2, 3], [1], []]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"services": ["wbe"]}, "Did you mean `web`?"),
        ({"scale": {"nothing": 1}}, "no service 'nothing'"),
        ({"scale": {"train": 2}}, "not being deployed"),
        ({"scale": {"api": 2}}, "container_name"),
        ({"scale": {"web": 1001}}, "from 0 to 1,000"),
    ],
)
def test_a_bad_choice_is_refused(folder, options, words):
    with pytest.raises(FailedPreconditionError) as refusal:
        folder.load(PROJECT, **options)
    assert words in str(refusal.value)


def test_an_outline_needs_nothing_of_the_services(folder):
    assert outline(environment={}) is None
    folder.write("more.yaml", "services: {b: {image: '${B:?}', profiles: [p]}}")
    folder.write("compose.yaml", "include: [more.yaml]\nservices: {a: {env_file: absent, surprise: 1}}")
    assert outline(environment={}) == Outline("stack", ["b", "a"])
    folder.write("compose.override.yaml", "name: ${NAME:?}")
    assert outline(environment={"NAME": "mine"}).name == "mine"
    with pytest.raises(FailedPreconditionError, match="NAME needs a value"):
        outline(environment={})
