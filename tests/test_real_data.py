"""Everyday commands, fogorch's and Docker's, on two hosts with Docker engines: no data is lost or swapped."""

import pytest

from node_agent.docker import containers as labels
from tests.support import hosts
from tests.support.fleet import containers_of, eventually, fleet
from tests.support.shop import file_of, on

pytestmark = pytest.mark.engines

QUICK = {"update_config": {"monitor": "100ms"}}


def service(script="", node="", *, image=hosts.IMAGE, last_words="", **keys):
    command = ["sh", "-c", f"trap '{last_words} exit 0' TERM; {script} sleep 100000 & wait"]
    return {"image": image, "command": command, "deploy": QUICK | (on(node)["deploy"] if node else {})} | keys


@pytest.fixture(scope="module")
def cluster():
    if reason := hosts.missing():
        pytest.skip(reason)
    with fleet(2, "--taint-at", "100") as cluster:
        yield cluster
        assert "Traceback" not in cluster.logs(), cluster.logs()


@pytest.fixture
def deploy(cluster):
    yield lambda *flags, check=True, **services: cluster.deploy(
        "shop", file_of(**services), "--wait", *flags, check=check
    )
    cluster.run("rm", "shop", "--volumes", "--wait", check=False)


def container(cluster, name):
    """The one of that service that runs."""
    (found,) = (
        host.docker.containers.get(entry["Id"])
        for host in cluster.hosts
        for entry in containers_of(host, "shop")
        if entry["Labels"][labels.SERVICE] == name
    )
    return found


def output(cluster, name, script):
    return container(cluster, name).exec_run(["sh", "-c", script]).output.decode().strip()


def states(cluster):
    return {task["service"]: task["state"] for task in cluster.ask("ps", "shop")}


def build(host, name, *changes):
    base = host.docker.containers.create(hosts.IMAGE)
    base.commit(name, changes=list(changes))
    base.remove()


def test_a_volume_that_the_image_declares_is_data(cluster, deploy):
    for host in cluster.hosts:
        build(host, "withvol", "VOLUME /var/db")
    db = service(image="withvol")
    assert "withvol declares a volume at /var/db" in deploy(db=db).stderr
    output(cluster, "db", "echo sold > /var/db/orders")

    deploy(db=db | {"deploy": {"replicas": 1}})
    cluster.run("rm", "shop", "--wait")
    assert "--allow-empty" in deploy(postgres=db, check=False).stderr
    deploy(db=db)
    assert output(cluster, "db", "cat /var/db/orders") == "sold"

    cluster.run("rm", "shop", "--volumes", "--wait")
    eventually(lambda: not any(host.docker.volumes.list() for host in cluster.hosts), "the volume to go")


def test_a_checkout_that_lacks_a_writable_folder_deletes_nothing_from_it(cluster, deploy):
    app, seeds = service(volumes=["./data:/data", "./app.db:/app.db"]), cluster.site.home / "data"
    seeds.mkdir()
    (seeds / "settings").write_text("currency=EUR\n")
    (cluster.site.home / "app.db").write_text("tables\n")
    deploy(app=app)
    seeds.rename(cluster.site.home / "elsewhere")
    (cluster.site.home / "app.db").unlink()
    deploy(app=app)
    assert output(cluster, "app", "cat /data/settings /app.db").split() == ["currency=EUR", "tables"]


@pytest.mark.parametrize("node", ["h1", "h2"], ids=["one-node", "two-nodes"])
def test_a_dependant_writes_its_last_record_when_the_stack_is_removed(cluster, deploy, tmp_path, node):
    listener = "nc -ll -p 5000 -e sh -c 'head -n 1 >> /out/records' &"
    deploy(
        db=service(listener, "h1", volumes=[f"{tmp_path}:/out"]),
        app=service("", node, last_words="sleep 2; echo flushed | nc -w 5 db 5000;", depends_on=["db"]),
    )
    cluster.run("rm", "shop", "--wait")
    assert (tmp_path / "records").read_text() == "flushed\n"


def test_a_container_of_the_file_is_followed_and_ports_and_addresses_change_hands(cluster, deploy):
    def version(first, second):
        networks = {"lan": {"ipam": {"config": [{"subnet": "10.99.0.0/24"}]}, "labels": {"owner": first}}}
        own = {
            first: {"ports": ["8080:80"], "networks": {"lan": {"ipv4_address": "10.99.0.10"}}},
            second: {"networks": ["lan"]},
        }
        return {
            "networks": networks,
            "vpn": service(container_name="tunnel", **own["vpn"]),
            "web": service(depends_on=["vpn"], **own["web"]),
            "app": service(network_mode="container:tunnel"),
        }

    deploy(**version("web", "vpn"))
    deploy(**version("vpn", "web"))
    assert container(cluster, "vpn").ports["80/tcp"][0]["HostPort"] == "8080"
    assert "10.99.0.10" in output(cluster, "app", "ip address")


def test_a_deploy_runs_an_image_that_was_rebuilt_on_the_node(cluster, deploy):
    till = service(node="h2", image="till:dev")
    for release in "12":
        build(cluster.hosts[1], "till:dev", f"ENV RELEASE={release}")
        assert "deployed" in deploy(till=till).stdout
        assert output(cluster, "till", "echo $RELEASE") == release
    assert "unchanged" in deploy(till=till).stdout


def test_it_lives_with_dockers_own_commands(cluster, deploy):
    app, docker = service(node="h2", restart="on-failure"), cluster.hosts[1].docker
    deploy(app=app)
    own = container(cluster, "app")

    def becomes(state):
        eventually(lambda: states(cluster) == {"app": state}, f"it to be {state}")

    for act, undo in ((own.stop, own.start), (own.pause, own.unpause), (own.stop, lambda: deploy(app=app))):
        act()
        becomes("stopped")
        undo()
        becomes("running")
    own.rename("renamed")
    own.restart()
    copy = docker.containers.run(own.commit().id, detach=True)
    own.kill()
    eventually(lambda: own.reload() or own.status == "running", "it to start again")
    cluster.run("rm", "shop", "--wait")
    assert [each.id for each in docker.containers.list(all=True)] == [copy.id]
    copy.remove(force=True)


@pytest.mark.parametrize("has_agent", [False, True], ids=["reboot", "engine-restart"])
def test_a_stop_that_a_service_did_not_choose_is_not_its_completion(cluster, deploy, has_agent):
    host, policies = (
        cluster.hosts[1],
        {"clean": "on-failure", "counted": "on-failure:1", "until": "unless-stopped"},
    )
    deploy(**{name: service(node="h2", restart=restart) for name, restart in policies.items()})
    for _ in range(2):
        if not has_agent:
            cluster.agents[host.name].terminate()
            cluster.agents[host.name].wait()
        host.stop_engine()
        host.start_engine()
        if not has_agent:
            cluster.start_agent(host)
        eventually(lambda: len(containers_of(host, "shop")) == len(policies), "all to run again")


def test_a_pruned_volume_is_not_made_anew(cluster, deploy):
    db, docker = service(node="h2", volumes=["data:/data"]), cluster.hosts[1].docker
    deploy(db=db)
    cluster.run("scale", "shop", "db=0", "--wait")
    assert docker.volumes.prune({"all": True} if docker.api.api_version >= "1.42" else {})["VolumesDeleted"]
    cluster.run("scale", "shop", "db=1")
    eventually(
        lambda: "shop_data is missing on h2" in cluster.run("ps", "shop").stdout, "the loss to be told"
    )
    assert docker.volumes.list() == []


def test_a_stack_takes_over_from_compose_once_that_is_down(cluster, deploy):
    names = {"project": "shop", "service": "db", "oneoff": "False"}
    old = cluster.hosts[1].docker.containers.run(
        hosts.IMAGE,
        ["sh", "-c", "echo sold > /data/orders; sleep 1000"],
        labels={f"com.docker.compose.{name}": value for name, value in names.items()},
        volumes=["shop_data:/data", "/cache"],
        detach=True,
    )
    db = service(volumes=["data:/data"])
    cluster.deploy("shop", file_of(db=db))
    advice = "copy db:/cache into a named volume, and then run `docker compose down`"
    eventually(lambda: advice in cluster.ask("ps", "shop")[0]["detail"], "it to wait for Compose")
    old.remove(force=True, v=True)
    deploy(db=db)
    assert output(cluster, "db", "cat /data/orders") == "sold"
