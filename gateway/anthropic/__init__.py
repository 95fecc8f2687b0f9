"""Anthropic's Messages API, as a translation to one internal request and from one internal delta."""
