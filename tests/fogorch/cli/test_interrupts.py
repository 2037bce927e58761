import os
import signal
import threading
import time

import pytest
from grpc import _channel

from fogorch.cli.demo.cluster import LocalCluster


def test_a_client_that_is_interrupted_as_a_call_begins_can_be_closed(tmp_path, monkeypatch):
    begin_polling = _channel._run_channel_spin_thread

    def interrupt_first(state):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        begin_polling(state)

    cluster = LocalCluster(tmp_path / "cluster")
    cluster.folder.mkdir()
    try:
        cluster.found("a").close()
        client = cluster.connect(cluster.folder / "a" / "admin.toml")
        monkeypatch.setattr(_channel, "_run_channel_spin_thread", interrupt_first)
        with pytest.raises(KeyboardInterrupt):
            client.nodes()
        monkeypatch.undo()
        (closing := threading.Thread(target=client.close, daemon=True)).start()
        closing.join(10)
        assert not closing.is_alive()
    finally:
        cluster.remove()
