"""How a front's models are doing, from what its supervisor has heard of their nodes and what its own sessions show."""

from msgspec.structs import replace

from greenroom.gateway.fleet.fleet import Fleet
from greenroom.gateway.replicas.replica import Fitness, Replica
from greenroom.messages.cast import STARTING
from greenroom.messages.control import Bill
from greenroom.messages.sessions import Reach

UNREACHABLE = "No replica can be reached."


def survey(fleet: Fleet, bill: Bill, before: Reach) -> Reach:
    plans, listings = {plan.served_name: plan for plan in before.plans}, []
    for listing in bill.listings:
        name = listing.name
        replicas = (one for one in fleet.replicas() if one.plan.served_name == name)
        if started := [one for one in replicas if one.roster.problem != STARTING]:
            best, worst = min(started, key=_fitness), max(started, key=_fitness)
            plans[name] = replace(best.plan, linears=())
            unreached = any(node.model == name for node in fleet.problems)
            degraded = listing.degraded or unreached or worst.fitness >= Fitness.STALLED
            listing = replace(listing, status="loaded", problem=best.roster.problem, degraded=degraded)
        elif name in plans:  # It isn't "failed", which would cut the streams that wait for a replica.
            listing = replace(listing, status="loaded", problem=UNREACHABLE)
        listings.append(listing.described_by(plans[name]) if name in plans else listing)
    problems = (f"replica {node.number} at {node.address}: {problem}" for node, problem in fleet.problems.items())
    return Reach(Bill(tuple(listings)), tuple(plans.values()), next(problems, None))


def _fitness(replica: Replica) -> Fitness:
    return replica.fitness
