"""`fogorch federation create` and `update`, which take the same flags."""

from typing import Annotated, Any

import typer

from fogorch.cli.connection import connect
from fogorch.cli.federation import views
from fogorch.cli.options import Json, Via, flag, parse_values
from fogorch.cli.output import print_json, say
from fogorch.spec.durations import parse_duration

FederationName = Annotated[str, typer.Argument(metavar="NAME", help="The federation's name.")]


def define(
    context: typer.Context,
    name: FederationName,
    *,
    description: Annotated[str | None, flag("TEXT", "What it is for, and what data it takes.")] = None,
    model: Annotated[str | None, flag("NAME", "In the registry. By default, its own name.")] = None,
    is_open: Annotated[
        bool | None, typer.Option("--open/--by-invitation", help="Who may join. By default, the invited.")
    ] = None,
    invite: Annotated[list[str] | None, flag("USER", "Repeatable.")] = None,
    uninvite: Annotated[list[str] | None, flag("USER", "Repeatable.")] = None,
    rounds: Annotated[int | None, flag("N", "By default, 10.")] = None,
    quorum: Annotated[int | None, flag("N", "The fewest updates that make a round. By default, 1.")] = None,
    per_round: Annotated[int | None, flag("N", "Ask only so many in each round. 0 is all.")] = None,
    deadline: Annotated[
        str | None, flag("TIME", "For a round, or a turn in a ring. By default, 10m.")
    ] = None,
    shape: Annotated[
        str | None, flag("NAME,...", "star, ring or hierarchy. Rounds take several in turn.")
    ] = None,
    method: Annotated[str | None, flag("NAME", "fedavg, fedprox, fedsgd or split.")] = None,
    mu: Annotated[float | None, flag("X", "How hard FedProx pulls back. By default, 0.01.")] = None,
    rule: Annotated[
        str | None, flag("NAME", "guarded, mean, median, trimmed-mean, multi-krum, validation or own.")
    ] = None,
    faulty: Annotated[
        float | None, flag("SHARE", "For trimmed-mean and multi-krum. By default, 0.2.")
    ] = None,
    validate_every: Annotated[int | None, flag("N", "In rounds. With 0, only the last is validated.")] = None,
    reward: Annotated[float | None, flag("X", "What each round shares out. By default, 100.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="For participants. Repeatable.")
    ] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    terms: dict[str, Any] = {
        "description": description,
        "model": model,
        "is_open": is_open,
        "rounds": rounds,
        "quorum": quorum,
        "per_round": per_round,
        "deadline_s": None if deadline is None else parse_duration("--deadline", deadline),
        "shapes": None if shape is None else shape.replace(",", " ").split(),
        "method": method,
        "mu": mu,
        "rule": rule,
        "faulty": faulty,
        "validate_every": validate_every,
        "reward": reward,
    }
    terms, given = {key: value for key, value in terms.items() if value is not None}, parse_values(settings)
    client = connect(via)
    old = client.federations.show(name).definition if context.info_name == "update" else None
    terms["invited"] = sorted({*(old.invited if old else ()), *_names(invite)} - _names(uninvite))
    terms["settings"] = {k: v for k, v in ((old.settings if old else {}) | given).items() if v is not None}
    found = (client.federations.update if old else client.federations.create)(name, **terms)
    print_json(found) if json else say(views.one_line(found))


def _names(given: list[str] | None) -> set[str]:
    return {*" ".join(given or ()).replace(",", " ").split()}
