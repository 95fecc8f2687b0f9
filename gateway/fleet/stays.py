"""When a request's stay on a node is over. Both ends of a session must agree on that, and neither tells the other."""

from greenroom.messages.requests import Delta, Encoded, Failed, Handover, Request


def only_encodes(message: Request | Handover) -> bool:
    return isinstance(message, Handover) and not message.job


def is_last(news: Encoded | Delta | Failed, *, encode_only: bool) -> bool:
    """Whether a ledger closes a request with this."""
    if isinstance(news, Delta):
        return news.finish_reason is not None
    return isinstance(news, Failed) or encode_only or news.job is None
