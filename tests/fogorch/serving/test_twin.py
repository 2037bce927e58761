import json

import pytest

from fogorch.errors import InputError
from fogorch.serving.twin import state
from fogorch.serving.twin.mappings import RESULTS, read_mappings, updates_of
from fogorch.serving.twin.server import serving_twin
from fogorch.serving.twin.state import ResourcePath, Twin, Update
from tests.support.serving import colour_classifier, in_thread, png

MAPPINGS = """
mappings:
  - topic: site/+/air
    provider: "{2}"
    service: "{sensor.id}"
    time: at
    resources:
      pm25: {type: float, from: values.0, unit: µg/m³}
      on: Bool
      position: float[]
"""
TOPIC = "sensinact/serviceprovider/UC4/service/gate/resource/open"
RESOURCE = "/providers/UC4/services/gate/resources/open"


@pytest.fixture
def mappings(tmp_path):
    (path := tmp_path / "mappings.yaml").write_text(MAPPINGS)
    return read_mappings(path)


def air(**fields):
    return json.dumps({"sensor": {"id": 7}} | fields).encode()


def test_topics_of_the_papers_form_make_resources_with_a_history_and_a_feed(broker, cleanup):
    twin = cleanup.enter_context(in_thread(serving_twin(broker.url, [], 2, "", None)))
    start = twin.call("/changes")["last"]
    for payload, value in ((b"1", 1), (b"ajar", "ajar"), (b'{"by": "wind"}', {"by": "wind"})):
        if value == "ajar":
            broker.restart()
        broker.publish_until(lambda v=value: (twin.get(RESOURCE) or {}).get("value") == v, TOPIC, payload)
    assert (twin.call("/providers"), len(twin.call(f"{RESOURCE}/history"))) == ({"UC4": ["gate"]}, 2)
    feed = twin.call("/changes", after=start, wait=30)
    assert (feed["changes"][0]["value"], feed["changes"][-1]["value"], feed["missed"]) == (
        1,
        {"by": "wind"},
        False,
    )
    assert twin.call("/changes", after=0)["missed"]
    assert "nothing is known" in twin.call("/providers/other", status=404)


def test_results_appear_and_refusals_are_explained_to_whoever_has_the_token(broker, cleanup, serve, mappings):
    twin = cleanup.enter_context(in_thread(serving_twin(broker.url, mappings, 2, "key", None)))
    serve(colour_classifier(), input=f"{broker.url}/in", outputs={"r": f"{broker.url}/fogorch/results/cam"})
    broker.publish_until(lambda: twin.call("/providers", token="key"), "in", png("red"))
    assert twin.call("/providers/inference", token="key")["cam"]["label"]["value"] == "red"
    refusals = broker.publish_until(
        lambda: twin.call("/status", token="key")["refusals"], "site/a/air", air(values=["high"])
    )
    assert refusals[0]["error"] == "pm25 must be of the type float, and is 'high'"
    assert "Bearer" in twin.call("/providers", status=401)
    assert "/changes" in twin.get("/openapi.json")["paths"]


@pytest.mark.parametrize(
    "at", [1584673345, 1584673345000, "2020-03-20 03-02-25", "2020-03-20T04:02:25+01:00"]
)
def test_a_mapping_types_its_fields(mappings, at):
    found = updates_of("site/north/air", air(at=at, values=["12.5"], on="true", position="1, 2.5"), mappings)
    assert found[0] == Update(ResourcePath("north", "7", "pm25"), 12.5, 1584673345, "µg/m³")
    assert [update.value for update in found[1:]] == [True, [1, 2.5]]


@pytest.mark.parametrize(
    ("payload", "why"),
    [
        (air(on=True, at="20/03/2020"), "no Unix time"),
        (air(), "one of the mapping's fields"),
        (b'{"on": true}', "no name for {sensor.id}"),
        (b"\xff", "UTF-8"),
        (b"[" * 10**5, "no name for"),
        (bytes(2**21), "has over"),
    ],
    ids=range(6),
)
def test_a_message_that_does_not_fit_is_refused(mappings, payload, why):
    with pytest.raises(InputError, match=why):
        updates_of("site/north/air", payload, mappings)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("Bool", "flag", "no type 'flag'"),
        ("site/+", "site+", "no MQTT topic"),
        ("position", "on", "given twice"),
        ("time", "tiem", "tiem"),
        ("mappings:", "version: 2\nmappings:", "can only be 1"),
        ("Bool", "[" * 600, "mappings.yaml"),
    ],
    ids=range(6),
)
def test_a_mistake_in_the_file_is_named(tmp_path, old, new, why):
    (path := tmp_path / "mappings.yaml").write_text(MAPPINGS.replace(old, new))
    with pytest.raises(InputError, match=why):
        read_mappings(path)


def test_past_its_limits_the_twin_forgets_what_has_been_silent_longest(monkeypatch):
    monkeypatch.setattr(state, "MAX_RESOURCES", 3)
    monkeypatch.setattr(state, "MAX_BYTES", 10_000)
    twin = Twin(history=100)
    twin.apply(Update(ResourcePath("p", "s", name), 1) for name in "abcad")
    assert [reading.place.resource for reading in twin.latest()] == ["a", "c", "d"]
    twin.apply([Update(ResourcePath("p", "s", "d"), "x" * 4000)] * 5)
    assert (len(twin.latest()), len(twin.history(ResourcePath("p", "s", "d")))) == (3, 2)
    with pytest.raises(InputError, match="is no name"):
        twin.apply([Update(ResourcePath("p", "s", "fine"), 1), Update(ResourcePath("p", "s", "a/b"), 1)])
    assert len(twin.latest()) == 3


def test_history_goes_before_any_latest_value(monkeypatch):
    monkeypatch.setattr(state, "MAX_BYTES", 10_000)
    twin = Twin(100)
    twin.apply([Update(ResourcePath("a", "b", "quiet"), 1)])
    twin.apply(Update(ResourcePath("a", "b", f"busy{number % 2}"), "x" * 500) for number in range(100))
    assert [reading.place.resource for reading in twin.latest()] == ["busy0", "busy1", "quiet"]
    assert 2 < len(twin.history(ResourcePath("a", "b", "busy0"))) < 10


def test_a_result_with_many_scores_keeps_its_label():
    result = json.dumps({"label": "7", "outputs": {"y": [0.123456789] * 5000}}).encode()
    assert updates_of("fogorch/results/gate", result, [RESULTS]) == [
        Update(ResourcePath("inference", "gate", "label"), "7")
    ]
