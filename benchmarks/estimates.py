"""Replayed: reservations for real machines, and how many of those fit onto four hosts, beside other rules."""

import json

from benchmarks import _traces
from fogorch.learning.estimator import RISK
from fogorch.learning.estimator.charts import amounts_of
from fogorch.learning.estimator.forecasts import Forecaster
from sim.replay.estimates import compare, learned
from sim.replay.packing import Packing

OTHER_RISKS = (0.015, 0.025, 0.03, 0.04)


def main() -> None:
    parser = _traces.options(__doc__)
    parser.add_argument("--orders", type=int, default=300)
    options = parser.parse_args()
    sets = {name: _traces.load(options.data, name) for name in _traces.FOLDERS}
    model_for, capacity = _traces.cross_validated(sets.values()), amounts_of(_traces.HOST)
    figures = {"simulated": False}
    for name, traces in sets.items():
        figures[name] = {"machines": len(traces)}
        runs = [(trace, learned(trace, Forecaster(model_for(trace), capacity, RISK))) for trace in traces]
        for rule, outcomes in compare(runs).items():
            figures[name][rule] = {axis: outcome._asdict() for axis, outcome in outcomes.items()}
            print(name, rule, figures[name][rule], flush=True)

    packing = Packing(sets["bitbrains"], 4, _traces.HOST, options.orders)
    results, _ = packing.compare(model_for, RISK)
    results |= {
        f"learned at {risk:.1%}": packing.learned(model_for, risk, has_history=True) for risk in OTHER_RISKS
    }
    least = results["by_request"].placed
    figures["packing"] = {
        rule: r._asdict() | {"ratio": round(r.placed / least, 2)} for rule, r in results.items()
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
