from fogorch.errors import BusyError
from fogorch.rpc.throttle import Rate, Throttle


def test_a_caller_gets_its_burst_and_then_its_rate_however_hard_it_tries():
    now, admitted = 0.0, 0
    throttle = Throttle(lambda: now)
    for step in range(10_001):
        now = step / 1000
        try:
            throttle.admit("flood", Rate(8, 20))
            admitted += 1
        except BusyError:
            pass
    assert admitted == 20 + 8 * 10
