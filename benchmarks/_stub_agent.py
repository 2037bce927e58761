"""The real `fogorch` command, except that its agent's engine starts nothing and takes no time."""

from random import Random

from fogorch.cli.main import main
from node_agent import daemon
from sim.engine import SimEngine


class InstantEngine(SimEngine):
    start_delay_s = stop_delay_s = pull_delay_s = (0, 0)
    first_pid = 2**22
    """Linux gives no process such a number, so the agent takes no real process for a container."""


if __name__ == "__main__":
    daemon.open_runtime = lambda *_: InstantEngine(Random(0))
    main()
