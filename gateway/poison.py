"""Telling a request that crashes an actor from those that were merely there."""

from enum import StrEnum

import msgspec

from greenroom.messages.cast import Actor, Crash, Suspect


class Standing(StrEnum):
    SUSPECTED = "suspected"  # It was there at one crash. So are most requests, when an actor is killed.
    ISOLATED = "isolated"  # It was there at two, in company. It runs solo.
    BENCHED = "benched"  # It was alone at the second. It waits while a canary shows whether anything can run.
    ON_TRIAL = "on_trial"  # The canary passed. It runs solo once more.
    CONVICTED = "convicted"


# What another crash at the same place does: (if the request was in company, if it was alone).
_AFTER_A_CRASH = {
    Standing.SUSPECTED: (Standing.ISOLATED, Standing.BENCHED),
    Standing.ISOLATED: (Standing.ISOLATED, Standing.BENCHED),
    Standing.ON_TRIAL: (Standing.ON_TRIAL, Standing.CONVICTED),
}

# A kill from outside is seldom a request's doing, so it takes more of them to convict. It can't be ignored, since
# that is also how the kernel answers a request that takes all memory.
_MOST_RETRIALS = 5


class Strike(msgspec.Struct):
    """Where a request was at the last crash. Progress clears it."""

    actor: Actor
    place: Suspect
    standing: Standing
    roster: int
    retrials: int = 0


def judge(earlier: Strike | None, crash: Crash, place: Suspect, roster: int) -> Strike:
    if earlier and earlier.standing is Standing.BENCHED:  # This crash was under way before it was taken off.
        return earlier
    if not (earlier and earlier.actor is crash.actor and _overlap(earlier.place, place)):
        return Strike(crash.actor, place, Standing.SUSPECTED, roster)
    standing = _AFTER_A_CRASH[earlier.standing][len(crash.suspects) == 1]
    if standing is Standing.CONVICTED and crash.from_outside and earlier.retrials < _MOST_RETRIALS:
        return Strike(crash.actor, place, Standing.BENCHED, roster, earlier.retrials + 1)
    return Strike(crash.actor, place, standing, roster, earlier.retrials)


def _overlap(a: Suspect, b: Suspect) -> bool:
    """Chunks are cut differently from one attempt to the next, so the same place is any position in common."""
    return a.first <= b.last and b.first <= a.last
