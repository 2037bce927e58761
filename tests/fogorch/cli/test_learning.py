import json

import pytest


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "belongs to no cluster yet"),
        (("--round-every", "soon"), "--round-every"),
        (("--deadline", "0.1s"), "a second or more"),
        (("--listen", "0.0.0.0:7500"), "--advertise"),
        (("--database", "mysql://db/models"), "postgresql://USER@HOST/NAME"),
        (("--start-from", "missing.npz"), "missing.npz"),
        (("--join", "hello"), "token"),
    ],
)
def test_a_controller_names_what_is_wrong_with_its_flags(stranger, flags, cause):
    assert cause in stranger.error("controller", "--data-dir", "cloud", *flags, status=2)


def test_a_token_admits_only_the_kind_of_member_that_it_was_made_for(user):
    for_nodes, for_controllers = (
        user.run("token", *flags).stdout.strip() for flags in ((), ("--controller",))
    )
    assert "--controller" in user.error("controller", "--data-dir", "cloud", "--join", for_nodes, status=1)
    agent = ("agent", "--data-dir", "node", "--runtime", "process", "--join", for_controllers)
    assert "controller" in user.run(*agent, status=1).stderr.splitlines()[-1]
    assert sorted(user.states()) == [*"abc"]


def test_a_new_cluster_advises_from_the_chart_and_shows_its_starting_model(user):
    web = {"command": "sleep 600", "x-fogorch": {"radar": {"cpu": 2}}}
    user.run(
        "deploy", user.write("new.yaml", json.dumps({"services": {"web": web}})), "--name", "new", "--wait"
    )
    (advice,) = user.ask("advise", "new")
    assert (advice["asked"]["cpu"], advice["proposed"], advice["measured_s"]) == (0.125, {"cpu": 2}, 0)
    assert "it has not been measured yet" in user.run("advise", "new").stdout
    assert "no stack 'old'" in user.error("advise", "old", status=1)
    assert [node["uses"] for node in user.ask("models")["learners"]] == ["starting"] * 3
    assert "controller" in user.error("models", "pin", status=1)
    user.run("rm", "new", "--wait")
