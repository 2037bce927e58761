import json
import re
import shutil
import signal
import subprocess

import pytest

from fogorch.cli.demo.cluster import free_port
from fogorch.client import Client, State
from fogorch.security.config import Config
from tests.support.fleet import FOGORCH, eventually

SLEEPERS = """
services:
  web:
    command: sleep ${SECONDS_ASLEEP:-600}
    deploy: {replicas: 3}
"""


def test_a_stack_is_deployed_used_and_removed(user):
    file = user.write("shop.yaml", SLEEPERS)
    assert user.run("deploy", file, "--name", "shop", "--dry-run").stdout.count("would start on") == 3
    assert "no stack 'shop'" in user.error("ps", "shop", status=1)

    done = user.run("deploy", file, "--name", "shop", "--wait")
    assert done.stdout.startswith("shop: deployed (version 1, stored on 3 nodes)")
    assert done.stderr.splitlines()[-1].endswith("3 of 3 ready")
    assert sorted((task["node"], task["state"]) for task in user.ask("ps", "shop")) == [
        (n, "running") for n in "abc"
    ]
    assert re.search(
        r"web/0: . won attempt 1\n  web: estimated from its chart, low confidence: .*\n"
        r" +NODE +SCORE +BALANCE +IDLE +IMAGE +ROOM +SPREAD",
        user.run("why", "shop").stdout,
    )
    assert user.ask("deploy", file, "--name", "shop")["changed"] is False

    user.run("scale", "shop", "web=1", "--wait")
    (task,) = user.ask("ps", "shop")
    target = min({*"abc"} - {task["node"]})
    user.run("move", "shop", "web", "--to", target, "--wait")
    assert [task["node"] for task in user.ask("ps", "shop")] == [target]
    assert user.ask("scale", "shop", "web", "2")["version"] == 4

    user.run("rm", "shop", "--wait")
    assert user.ask("ps", "shop") == []
    assert {"requested", "admitted", "started", "stopping", "removed"} <= {
        e["kind"] for e in user.ask("events", "shop")
    }
    assert "admin removed shop" in user.run("events").stdout


TALKER = """
services:
  web:
    command: [sh, -c, "echo '\\e[1m'$$WORD'\\e[0m \\a'; exec sleep 600"]
    environment: {WORD: one}
    deploy: {update_config: {monitor: 100ms}}
"""


def test_a_stack_is_updated_looked_into_and_rolled_back(user):
    user.run("deploy", user.write("talk.yaml", TALKER), "--name", "talk", "--wait")
    file = user.write("talk.yaml", TALKER.replace("WORD: one", "WORD: two"))
    assert user.run("deploy", file, "--name", "talk", "--dry-run").stdout.startswith(
        "~ web (new containers)\n    environment.WORD: changed\nweb/0: would be updated"
    )
    user.run("deploy", file, "--name", "talk", "--wait")
    assert re.fullmatch(r"web/0 . \| two \\x07\n", user.run("logs", "talk").stdout)
    user.run("rollback", "talk", "--wait")
    done = user.run("exec", "talk", "web", "--", "sh", "-c", "echo $WORD; echo oh >&2; exit 3", status=3)
    assert (done.stdout, done.stderr) == ("one\n", "oh\n")
    assert re.search(
        r"\n3 .* admin +rollback to 1 +web: environment.WORD\n", user.run("history", "talk").stdout
    )
    user.run("rm", "talk")


def test_every_command_works_through_any_node(shared_cluster):
    cluster, user = shared_cluster
    a, b, c = cluster.addresses.values()
    user.run("deploy", user.write("any.yaml", SLEEPERS), "--name", "any", "--via", b)
    user.run("scale", "any", "web=2", "--wait", "--via", c)
    assert len(user.ask("why", "any", "web", "--via", b)) == 2
    assert user.run("token", "--via", c).stdout.startswith("fog1-")
    user.run("rm", "any", "--wait", "--via", a)


def test_work_that_cannot_run_says_why(user):
    file = user.write(
        "odd.yaml",
        """
        services:
          big: {command: sleep 600, deploy: {replicas: 1, resources: {reservations: {memory: 2G}}}}
          boxed: {image: nginx, deploy: {replicas: 1}}
          far: {command: sleep 600, deploy: {placement: {constraints: ["node.labels.site == \\e[31mmoon"]}}}
        """,
    )
    done = user.run("deploy", file, "--name", "odd", "--wait", "--timeout", "2s", status=1)
    assert (
        "odd is not ready after 2 s: 0 of 3 ready, 3 waiting; big/0: 3 nodes short of memory" in done.stderr
    )
    why = user.run("why", "odd").stdout
    assert "short of memory (needs 2 GiB, has 1 GiB)" in why
    assert "boxed has no command, and this node runs commands, not images" in why
    assert "\x1b" not in why + user.run("ps").stdout + user.run("events").stdout
    user.run("rm", "odd")


def test_waiting_fails_when_a_service_does(user):
    file = user.write("job.yaml", "services: {job: {command: [sh, -c, exit 7], restart: 'no'}}")
    done = user.run("deploy", file, "--name", "job", "--wait", status=1)
    assert re.search(r"error: job/job/0 failed on .: exited with 7", done.stderr)
    user.run("rm", "job")


def test_a_wrong_file_deploys_nothing(user):
    file = user.write("wrong.yaml", SLEEPERS + "    x-fogorch:\n      radar: {memroy: 2}\n")
    line = user.error("deploy", file, "--name", "wrong", status=2)
    assert re.fullmatch(r"error: wrong.yaml:7: .*'memroy'.*did you mean 'memory'\?", line)
    assert not [task for task in user.ask("ps") if task["stack"] == "wrong"]


def test_the_python_client_does_what_the_commands_do(user, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(user.home))
    with Client.connect(user.env["FOGORCH_CONFIG"]) as client:
        tasks = client.wait(client.deploy(user.home / user.write("py.yaml", f"name: py{SLEEPERS}")))
        assert [task.state for task in tasks] == [State.RUNNING] * 3
        assert [node.labels for node in client.nodes()] == [{}, {"site": "b"}, {"site": "c"}]
        assert client.wait(client.remove("py")) == ()


def test_the_client_finds_its_own_settings_and_outlives_the_only_node_in_them(own_cluster):
    cluster, user = own_cluster
    (user.home / "fogorch").mkdir(exist_ok=True)
    shutil.move(user.env.pop("FOGORCH_CONFIG"), user.home / "fogorch" / "config.toml")
    cluster.kill("a")
    assert user.ask("deploy", user.write("shop.yaml", SLEEPERS), "--wait")["copies"] == 2
    eventually(lambda: user.states()["a"] == "lost", "a to be given up")
    assert "the events of a are missing" in user.run("events").stderr

    cluster.kill("b")
    cluster.kill("c")
    assert re.fullmatch(
        r"error: cannot reach the cluster: nothing listens at .* of the 3 known .*",
        user.error("ps", status=1),
    )


def test_check_needs_no_cluster(stranger):
    file = stranger.write("compose.yaml", SLEEPERS + "    build: .\n    image: app:1\n")
    stranger.write(".env", "SECONDS_ASLEEP=5\n")
    done = stranger.run("check", file, "--resolved")
    assert json.loads(done.stdout)["services"]["web"]["command"] == ["sleep", "5"]
    assert re.match(r"warning: compose.yaml:6: services.web.build is ignored", done.stderr)
    assert stranger.ask("check", file)["groups"] == [
        {"name": "web", "services": ["web"], "replicas": 3, "on_loss": "replace"}
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ps"], "no credentials: set FOGORCH_CONFIG"),
        (["delpoy"], "did you mean 'deploy'?"),
        (["check", "absent.yaml"], "cannot read the file: No such file"),
        (["scale", "shop", "web=-1"], "write it like web=3"),
        (["token", "--valid", "soon"], "write it like 90s"),
        (["demo", "--stop", "."], "is not the folder of a demo"),
        (["agent", "--data-dir", "d"], "give one of --init, --join"),
        (["agent", "--data-dir", "d", "--join", "fog1-abc"], "the token is damaged"),
        (["agent", "--data-dir", "d", "--init", "--listen", "7400"], "is not an address"),
        (["agent", "--data-dir", "d", "--init", "--memory", "512"], "give it a unit"),
        (["agent", "--data-dir", "d", "--init", "--cpus", "nan"], "--cpus must be between"),
        (["agent", "--data-dir", "d", "--init", "--label", "gpu"], "write it like gpu=true"),
    ],
)
def test_bad_usage_gives_a_one_line_error(stranger, words, message):
    assert message in stranger.error(*words, status=2)


def test_an_agent_that_cannot_be_reached_gives_a_one_line_error(user, stranger):
    address = f"127.0.0.1:{free_port()}"
    Config((address,), Config.read(user.home / "nodes/a/admin.toml").credentials).write(
        stranger.home / "c.toml"
    )
    stranger.env["FOGORCH_CONFIG"] = "c.toml"
    assert (
        stranger.error("nodes", status=1) == f"error: cannot reach the cluster: nothing listens at {address}"
    )


def test_taint_top_and_events_follow_work_on_a_live_cluster(user):
    argv = [*FOGORCH, "events", "--follow", "--json"]
    with subprocess.Popen(
        argv, env=user.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as follower:
        try:
            user.run("taint", "a", "lab")
            user.run("taint", "b", "lab")
            eventually(lambda: user.run("nodes").stdout.count("lab:refuse") == 2, "the taints")
            user.run("deploy", user.write("few.yaml", SLEEPERS), "--name", "few", "--wait")
            assert "with the taint lab" in user.run("why", "few").stdout
            rows = eventually(
                lambda: [row for row in user.ask("top", "few") if "cpu" in row["used"]], "a sample"
            )
            assert {row["node"] for row in rows} == {"c"}
            assert re.search(
                r"^c +few/web/0 .* MiB / [\d.]+ MiB .*still learning", user.run("top").stdout, re.MULTILINE
            )
            assert any(event["stack"] == "few" for event in map(json.loads, follower.stdout))
        finally:
            follower.send_signal(signal.SIGINT)
            for node in "ab":
                user.run("taint", node, "lab", "--remove", status=None)
            user.run("rm", "few", "--wait", status=None)
        assert "Traceback" not in follower.communicate()[1]
    eventually(lambda: "lab" not in user.run("nodes").stdout, "the taints to go")


def test_a_deploy_takes_its_variables_from_the_project_directory(user, tmp_path):
    (folder := tmp_path / "harbour").mkdir()
    (folder / ".env").write_text("COPIES=2\n")
    file = user.write("any.yaml", "services: {web: {command: sleep 9, deploy: {replicas: '${COPIES:-1}'}}}")
    plan = user.run("deploy", file, "--project-directory", str(folder), "--dry-run").stdout
    assert plan.count("would start on") == 2
