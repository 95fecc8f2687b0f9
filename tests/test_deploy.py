"""The files in deploy/ agree with the server. docs/operations.md says what other tools have checked."""

import json
import re
import tomllib

import pytest
import yaml

from greenroom.gateway.cli import serve
from tests.calls import call, complete
from tests.commands import command
from tests.servers import ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
DEPLOYMENT, SERVICE, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


@pytest.fixture
def options(monkeypatch):
    """What the pod's command line comes to."""
    chosen = []
    monkeypatch.setattr(serve, "switch_to_json", lambda level: None)
    monkeypatch.setattr(serve, "Logbook", lambda models: None)
    monkeypatch.setattr(serve, "supervise", lambda models, announcer: chosen.extend(models))
    program, *words = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    assert (program, command(*words, *CONTAINER["args"]).stderr) == ("greenroom", "")
    return chosen[0]


def test_the_pod_listens_where_it_is_looked_for_and_has_its_keys(options):
    [port], [served] = CONTAINER["ports"], SERVICE["spec"]["ports"]
    assert (options.host, options.port, served["targetPort"]) == ("0.0.0.0", port["containerPort"], port["name"])
    assert f"EXPOSE {options.port}\n" in DOCKERFILE
    [secret] = [volume["name"] for volume in POD["volumes"] if "secret" in volume]
    assert {mount["name"]: mount["mountPath"] for mount in CONTAINER["volumeMounts"]}[
        secret
    ] + "/keys" == options.api_key_file
    assert f"USER {POD['securityContext']['runAsUser']}:" in DOCKERFILE


def test_the_grace_period_outlasts_a_drain(options):
    _, pause_s = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] >= int(pause_s) + options.shutdown_timeout + 5


def test_the_probes_have_routes(tiny_server):
    paths = [CONTAINER[probe]["httpGet"]["path"] for probe in ("livenessProbe", "readinessProbe")]
    paths += re.findall(r"'GET', '(.*?)'", DOCKERFILE)
    assert [call(tiny_server, path).json["status"] for path in paths] == ["alive", "ok", "alive"]


def test_the_image_is_built_from_all_of_the_package_with_extras_that_exist():
    allowed = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert {link.name for link in (ROOT / "greenroom").iterdir() if link.is_symlink()} < allowed
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"ARG EXTRAS=(.*)", DOCKERFILE)[1].split(",")) <= extras.keys()


def test_every_metric_of_the_dashboard_is_served(tiny_server):
    complete(tiny_server, prompt="Hi", max_tokens=2)
    served = set(re.findall(r"^\w+", call(tiny_server, "/metrics").text, re.MULTILINE))
    asked = set(re.findall(r"greenroom_\w+", json.dumps(json.loads((ROOT / "deploy/grafana.json").read_text()))))
    assert len(asked) > 10 and asked - served == set()
