"""What the executor knows of one sequence."""

import msgspec

from greenroom.kernels.step import NO_ADAPTER, NO_SEAT, PICKED, Chunk
from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.steps import Terms


class Bookmark(msgspec.Struct):
    """All that a drafter may keep of a sequence through a snapshot."""

    read_tokens: int = 0


class Lane(msgspec.Struct):
    tokens: list[int]  # The last `awaited` of them are PICKED.
    computed: int  # Tokens whose KV is written, once the steps launched are done. Drafts count once accepted.
    tables: list[list[int]]
    terms: Terms
    seat: int = NO_SEAT
    seated: bool = False  # The device has its tables and its last pick.
    awaited: int = 0
    backstage_masks: int = 0  # How many of its next masks are made off the step's thread.
    ticket: int = 0  # Set while one is.
    paused: bool = False  # The scheduler has been told so, and waits for a Resume.
    streaming: bool = False  # It has had a pick launched since it joined.
    drafted: int = 0  # Tokens in the draft that is being verified.
    next_guess: int | None = None  # The draft's token after those. The last pick judges it at no cost.
    bookmark: Bookmark = msgspec.field(default_factory=Bookmark)

    @property
    def adapter(self) -> int:
        return NO_ADAPTER if self.terms.adapter is None else self.terms.adapter

    @property
    def draft_room(self) -> int:
        """The longest draft that may follow its last token.

        The next run may be planned before the scheduler hears what was accepted, so one position is left for it.
        A first token has no draft: it comes soonest that way, and a suspect of a crash is tried on its own tokens.
        """
        if not self.streaming or self.backstage_masks:
            return 0
        return min(len(self.tables[0]) * PAGE_TOKENS, self.terms.limit) - len(self.tokens) - 1

    @property
    def has_guessed(self) -> bool:
        """Whether the step that is under way will judge any token of a draft."""
        return self.drafted > 0 or self.next_guess is not None

    def launch(self, chunk: Chunk) -> None:
        self.seated = self.seat != NO_SEAT
        if chunk.sampling:
            self.streaming = True
            self.tokens.append(PICKED)
            self.awaited += 1

    def take_token(self, token: int) -> None:
        self.tokens[-self.awaited] = token
        self.awaited -= 1

    def take_further(self, token: int) -> None:
        """Its last token had been drafted, so the same pass computed it, and picked this one."""
        self.tokens.append(token)
        self.computed += 1
