"""How a step's tokens are divided among the sequences that could use them."""

from collections.abc import Callable

from greenroom.actors.scheduler.track import Track


def divide(tracks: list[Track], budget_tokens: int, turn: Callable[[Track], tuple[int, float]]) -> dict[Track, int]:
    """Share a budget among sequences with a gap, which come and are returned in order of seniority.

    The budget has a token for each. Streams get theirs first, so that no prompt stalls them. Half of the rest goes
    to the first sequence that is further behind, so that a long prompt can't starve. The other half goes by whose
    `turn` it is, and then to the smallest gaps, so that a short prompt needn't wait for a long one.
    """
    behind = [track for track in tracks if track.gap > 1]
    if not behind:
        return dict.fromkeys(tracks, 1)
    shares = {track: int(track.gap == 1 or track is tracks[0]) for track in tracks}
    budget_tokens -= sum(shares.values())
    claims = [(track, budget_tokens) for track in sorted(behind, key=lambda track: (turn(track), track.gap))]
    for track, most_tokens in [(behind[0], (budget_tokens + 1) // 2), *claims]:
        count = min(most_tokens, track.gap - shares[track], budget_tokens)
        shares[track] += count
        budget_tokens -= count
    return {track: count for track, count in shares.items() if count}


def line_ups(tracks: list[Track], *, solos_first: bool) -> list[list[Track]]:
    """The groups that could share a step, in the order to try them."""
    solos = [[track] for track in tracks if track.solo]
    others = [track for track in tracks if not track.solo] if solos else tracks
    return [*solos, others] if solos_first else [others, *solos]
