"""For stories about updates, in which the images `crashes` and `sickens` do so."""

from dataclasses import replace
from functools import partial

from fogorch.spec.stack import Constraint, Pace
from sim.stacks import group_of_one, run_image


def web(image="app:1", *, replicas=3, everywhere=False, port=0, memory_mib=0, **pace):
    group = group_of_one(
        "web", image=image, replicas=replicas, everywhere=everywhere, port=port, memory_mib=memory_mib
    )
    service = replace(group.services[0], options={"healthcheck": '{"test": ["CMD", "true"]}'})
    return replace(group, services=(service,), update=Pace(monitor_s=2, **pace))


def serve(zone, *groups):
    """Deploys the stack `shop`, and lets it run for long enough to be worth protecting."""
    for machine in zone.machines.values():
        machine.engine.behaviour = partial(run_image, machine.engine)
    zone.client().wait(zone.deploy("shop", *groups))
    zone.run_for(5)


def on(group, key, value, negated=False):
    return replace(group, constraints=(Constraint(key, value, negated),))


def fail_on(zone, nodes, image):
    """On these nodes alone, the image turns unhealthy."""

    def behave(engine, launch):
        sick = replace(launch, service=replace(launch.service, image="sickens:1"))
        run_image(engine, sick if launch.service.image == image else launch)

    for node in nodes:
        zone.machines[node].engine.behaviour = partial(behave, zone.machines[node].engine)


def images(zone, service="web"):
    """Those that run, by replica and then by node."""
    return [launch.service.image for launch in zone.launches(service)]


def settle_cleanly(zone):
    zone.safety.is_fault_run = True
    zone.run_for(60)
    zone.settle()
