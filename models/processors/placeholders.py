"""The tokens that hold a medium's place in a prompt."""

from collections.abc import Sequence

from greenroom.models.processors.processor import MediaError


def replace_marks(text: str, mark: str, replacements: Sequence[str]) -> str:
    first, *rest = text.split(mark)
    if len(rest) != len(replacements):
        raise MediaError(
            f"The model's chat template wrote {mark} {len(rest)} times for {len(replacements)} files. "
            "It may not take one in a message of this role."
        )
    return first + "".join(replacement + after for replacement, after in zip(replacements, rest, strict=True))


def find_runs(ids: Sequence[int], placeholder: int, lengths: Sequence[int]) -> list[int]:
    """Where each run of placeholders starts."""
    starts = [at for at, token in enumerate(ids) if token == placeholder and (at == 0 or ids[at - 1] != token)]
    if len(starts) != len(lengths) or ids.count(placeholder) != sum(lengths):
        raise MediaError(f"The model's tokenizer doesn't give its placeholder the id in config.json, {placeholder}.")
    return starts
