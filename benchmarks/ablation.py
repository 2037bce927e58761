"""What learning gains in placement, and whether the risk holds, on workloads that no model was trained on.

Models are trained on one half of the published machines. Fleets then run the other half of Bitbrains'.
"""

import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import permutations, product
from pathlib import Path

import numpy as np

from benchmarks import _identities, _traces
from benchmarks._replayed_fleet import replay
from fogorch.learning.estimator.files import write_model
from sim.replay.training import train
from sim.run.baselines import Baseline
from sim.run.runner import run_plan
from sim.run.sweep import interval_of
from sim.scenario.model import Arm, Scheduler
from sim.scenario.plan import draw_plan
from sim.scenario.reader import read_scenario, shipped

PARTS = ("arms", "grid", "corners", "shops", "identities")
FIRST_SEED = 100
"""Defaults were chosen on lower seeds, and on the half of the machines that the models here are made of."""
SIZES = {
    "small": {"nodes": "6", "nodes.box.cpus": "8", "nodes.box.memory": "16G", "deployments": "160"},
    "large": {"nodes": "4", "nodes.box.cpus": "24", "nodes.box.memory": "96G", "deployments": "300"},
}
RISKS = ("0.5%", "2%", "5%")
ARM_RISKS = ("2%", "10%")
MODELS = ("all", "light")
GRID = tuple(product(SIZES, MODELS, RISKS))
CORNERS = (
    ("small", "light", "0.5%"),
    ("small", "light", "5%"),
    ("large", "light", "0.5%"),
    ("large", "light", "5%"),
)
HEAVIEST = 0.15


def prepare(data, folder):
    """Writes the two models, and links the machines that neither has seen."""
    sets = {name: _traces.load(data, name) for name in _traces.FOLDERS}
    seen = [trace for traces in sets.values() for trace in traces[0::2]]
    busy = np.array([np.nanquantile(trace.series[:, 0], 0.98) for trace in seen])
    light = [
        trace for trace, cores in zip(seen, busy, strict=True) if cores <= np.quantile(busy, 1 - HEAVIEST)
    ]
    for name, traces in zip(MODELS, (seen, light), strict=True):
        write_model(folder / f"{name}.npz", train(traces))
    (folder / "unseen").mkdir()
    for trace in sets["bitbrains"][1::2]:
        (path,) = (data / "traces" / _traces.FOLDERS["bitbrains"]).glob(f"{trace.name}.*")
        (folder / "unseen" / path.name).symlink_to(path.absolute())


@cache
def scenario_of(folder, size, model, risk, arm):
    changes = {"agent.risk": risk, "learning": arm, "starting_model": str(folder / f"{model}.npz")}
    changes["workloads.vm.use.traces"] = str(folder / "unseen")
    return read_scenario(Path(__file__).with_suffix(".yaml"), SIZES[size] | changes)


def simulated(*case):
    """`case` has the arguments of `scenario_of`, and a seed. Returns the figures of each scheduler."""
    *settings, seed = case
    result = run_plan(draw_plan(replace(scenario_of(*settings), seed=seed)))
    return {outcome.figures.scheduler: asdict(outcome.figures) for outcome in result.outcomes}


def replayed(*case):
    *settings, seed = case
    plan = draw_plan(replace(scenario_of(*settings), seed=seed))
    work, overload = replay(plan)
    best = Baseline(plan, Scheduler.ALL_KNOWING).run().figures
    return {"fogorch": {"placed_work": work, "overload": overload}, "all-knowing": asdict(best)}


def shop(folder, arm, seed):
    scenario = read_scenario(shipped()["learning"], {"learning": arm, "seed": str(seed), "compare": "none"})
    return {"fogorch": asdict(run_plan(draw_plan(scenario)).outcomes[0].figures)}


def summed_up(figures):
    """The mean, and half the width of its 95% interval."""
    found = interval_of(list(map(float, figures)))
    return [round(found.mean, 4), None if found.high is None else round(found.high - found.mean, 4)]


def of(runs, key, scheduler="fogorch"):
    return np.array([run[scheduler][key] for run in runs])


def row(runs, scheduler="fogorch"):
    keys = [
        key
        for key in ("placed_work", "overload", "oom_kills", "moves", "outages")
        if runs[0][scheduler].get(key) is not None
    ]
    figures = {key: summed_up(of(runs, key, scheduler)) for key in keys}
    if "all-knowing" in runs[0]:
        figures["of_all_knowing"] = summed_up(
            of(runs, "placed_work", scheduler) / of(runs, "placed_work", "all-knowing")
        )
    return figures


def kept(work, folder, case):
    path = folder / f"{work.__name__}-{'-'.join(map(str, case))}.json"
    if not path.exists():
        path.write_text(json.dumps(work(folder, *case)))
    return json.loads(path.read_text())


def run_all(pool, work, folder, cases, seeds):
    """Prints each case as it ends, since all of them take hours."""
    found = {}
    pending = pool.map(partial(kept, work, folder), [(*case, seed) for case in cases for seed in seeds])
    for case in cases:
        runs = found[case] = [next(pending) for _ in seeds]
        print(*case, json.dumps(row(runs)), flush=True)
    return found


def work_within(points, overload):
    """The most work that an arm places with no more overload, on the line through its `points`, if any."""
    overloads, work = zip(*sorted(points), strict=True)
    most = np.interp(overload, overloads, np.maximum.accumulate(work), left=np.nan)
    return None if np.isnan(most) else round(most, 4)


def arms(pool, folder, seeds):
    """Each arm runs at two risks, so that two arms can be compared at the overload of either."""
    cases = [("small", "all", risk, arm.value) for risk in ARM_RISKS for arm in Arm]
    runs = {case[-2:]: each for case, each in run_all(pool, simulated, folder, cases, seeds).items()}
    points = {
        case: (of(each, "overload").mean(), of(each, "placed_work").mean()) for case, each in runs.items()
    }
    figures = {f"{arm} {risk}": row(each) for (risk, arm), each in runs.items()}
    for (risk, arm), each in runs.items():
        ours, found = runs[risk, Arm.FEDERATED], figures[f"{arm} {risk}"]
        if arm != Arm.FEDERATED:
            for key in ("placed_work", "overload"):
                found[f"{key}_of_federated_minus_this"] = summed_up(of(ours, key) - of(each, key))
            for one, other in permutations((arm, Arm.FEDERATED.value)):
                line = [points[each_risk, one] for each_risk in ARM_RISKS]
                found[f"work_of_{one}_at_overload_of_{other}"] = work_within(line, points[risk, other][0])
    ours = runs[ARM_RISKS[0], Arm.FEDERATED]
    figures |= {name: row(ours, name) for name in ours[0] if name != "fogorch"}
    figures["vpa"]["federated_over_this"] = summed_up(
        of(ours, "placed_work") / of(ours, "placed_work", "vpa")
    )
    return figures


def grid(pool, folder, seeds, work=replayed, cells=GRID):
    found = run_all(pool, work, folder, [(*cell, Arm.FEDERATED.value) for cell in cells], seeds)
    return {" ".join(case[:-1]): row(runs) for case, runs in found.items()}


def corners(pool, folder, seeds):
    return grid(pool, folder, seeds, simulated, CORNERS)


def shops(pool, folder, seeds):
    zone, federated = run_all(pool, shop, folder, [(Arm.ZONE.value,), (Arm.FEDERATED.value,)], seeds).values()
    ratios = of(federated, "placed_work") / of(zone, "placed_work")
    return {"zone": row(zone), "federated": row(federated), "ratio": summed_up(ratios)}


def identities(pool, folder, seeds):
    runs = list(pool.map(_identities.compare, seeds))
    return {way: {key: summed_up(of(runs, key, way)) for key in figures} for way, figures in runs[0].items()}


def main() -> None:
    parser = _traces.options(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--keep", type=Path, help="a folder for the models and runs, from which to resume")
    options = parser.parse_args()
    seeds, figures = range(FIRST_SEED, FIRST_SEED + options.seeds), {"simulated": True}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(options.jobs) as pool:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if {"arms", "grid", "corners"} & {*options.parts} and not (folder / "unseen").exists():
            prepare(options.data, folder)
        for part in (arms, grid, corners, shops, identities):
            if part.__name__ in options.parts:
                figures[part.__name__] = part(pool, folder, seeds)
                print(json.dumps({part.__name__: figures[part.__name__]}), flush=True)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
