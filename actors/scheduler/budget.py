"""How a step's tokens are divided among the sequences that could use them."""

from collections.abc import Callable

from greenroom.actors.scheduler.track import Track


def divide(
    tracks: list[Track], budget_tokens: int, turn: Callable[[Track], tuple[int, float]]
) -> list[tuple[Track, int]]:
    """Share a budget among sequences with a gap, which come and are returned in order of seniority.

    Streams come first, a token each, so that no prompt stalls them. Half of the rest goes to the first sequence
    that is further behind, so that a long prompt can't starve. The other half goes by whose `turn` it is, and
    then to the smallest gaps, so that a short prompt needn't wait for a long one.
    """
    gaps = {track: track.gap for track in tracks}
    shares = dict.fromkeys(tracks, 0)

    def give(track: Track, most_tokens: int) -> None:
        nonlocal budget_tokens
        count = min(most_tokens, gaps[track] - shares[track], budget_tokens)
        shares[track] += count
        budget_tokens -= count

    for track in tracks:
        if gaps[track] == 1 or track is tracks[0]:
            give(track, 1)
    behind = [track for track in tracks if gaps[track] > 1]
    if behind:
        give(behind[0], (budget_tokens + 1) // 2)
    for track in sorted(behind, key=lambda track: (turn(track), gaps[track])):
        give(track, budget_tokens)
    return [(track, count) for track, count in shares.items() if count]


def line_ups(tracks: list[Track], *, solos_first: bool) -> list[list[Track]]:
    """The groups that could share a step, in the order to try them."""
    solos = [[track] for track in tracks if track.solo]
    others = [track for track in tracks if not track.solo]
    return [*solos, others] if solos_first else [others, *solos]
