"""Where requests wait for their media to be decoded, and the order in which that is done."""

from operator import attrgetter

import msgspec

from greenroom.messages.media import Medium
from greenroom.messages.prompts import media_of
from greenroom.messages.requests import Request

MAX_DECODED_BYTES = 2 << 30  # Of one request's media. A small file may decode to much.

_MOST_AT_ONCE = 4  # This bounds their memory, and leaves half of the threads backstage to grammars.
_MOST_TO_SHARE = 2  # With more under way, a party gets no second place: the rest are kept for newcomers.


class Party(msgspec.Struct):
    """Requests with the same media, such as the choices of one prompt."""

    digests: list[str]
    missing: dict[str, Medium]
    requests: list[Request] = []
    decoded_bytes: int = 0


class Foyer(msgspec.Struct):
    parties: list[Party] = []
    decoding: dict[int, Medium] = {}  # By ticket.

    def join(self, request: Request) -> None:
        media = media_of(request.prompt)
        digests = [medium.digest for medium in media]
        party = next((party for party in self.parties if party.digests == digests), None)
        if party is None:
            self.parties.append(party := Party(digests, dict(zip(digests, media, strict=True))))
        party.requests.append(request)

    def leave(self, request_id: str) -> None:
        for party in self.parties:
            party.requests = [request for request in party.requests if request.id != request_id]
        self.parties = [party for party in self.parties if party.requests]

    def waiting_for(self, medium: Medium) -> list[Party]:
        return [party for party in self.parties if medium.digest in party.missing]

    def next_to_decode(self) -> tuple[str, Medium] | None:
        """With the id of a request that wants it. Parties take turns, so one with many media holds up no other."""
        if len(self.decoding) >= _MOST_AT_ONCE:
            return None
        busy = {medium.digest for medium in self.decoding.values()}
        for party in self._contenders():
            due = [medium for digest, medium in party.missing.items() if digest not in busy]
            if due and (len(due) == len(party.missing) or len(busy) < _MOST_TO_SHARE):
                self.parties.remove(party)
                self.parties.append(party)
                return party.requests[0].id, due[0]
        return None

    def _contenders(self) -> list[Party]:
        """Once they hold much, the furthest finishes first. Or they might fill the store, with none of them whole."""
        crowded = sum(party.decoded_bytes for party in self.parties) > MAX_DECODED_BYTES
        return [max(self.parties, key=attrgetter("decoded_bytes"))] if crowded else self.parties
