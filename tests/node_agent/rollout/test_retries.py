"""An update whose container could not be started is tried again by the next deploy."""

import pytest

from fogorch.client import NotRunningError
from fogorch.errors import EngineError
from tests.support.updates import images, serve, web


def test_a_version_that_could_not_start_is_tried_at_once_when_it_is_deployed_again(make_zone, monkeypatch):
    zone = make_zone("a")
    serve(zone, web(replicas=1))
    client, engine = zone.client(), zone.machines["a"].engine
    start = engine.start

    async def start_only_the_old(launch):
        if launch.service.image == "app:2":
            raise EngineError("its subnet is taken")
        return await start(launch)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "start", start_only_the_old)
        for _ in range(2):
            with pytest.raises(NotRunningError, match=r"rolled back.*its subnet is taken"):
                client.wait(zone.deploy("shop", web("app:2", replicas=1)), timeout_s=30)
    client.wait(zone.deploy("shop", web("app:2", replicas=1)), timeout_s=30)
    assert images(zone) == ["app:2"]
