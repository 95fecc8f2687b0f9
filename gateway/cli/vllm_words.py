"""Lets a command line that was written for vLLM mean the same here."""

ALWAYS_ON = (
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-lora",
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
)
_SHORT = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size", "-dp": "--data-parallel-size"}


def in_our_words(words: list[str]) -> list[str]:
    ours: list[str] = []
    for word in words:
        if ours[-2:-1] == ["--lora-modules"] and not word.startswith("-") and ("=" in word or word.startswith("{")):
            ours.append("--lora-modules")  # vLLM takes `--lora-modules a=x b=y`, and typer needs the flag before each.
        flag, equals, value = word.partition("=")
        if word not in ALWAYS_ON:
            ours.append(_SHORT.get(flag, flag) + equals + value)
    return ours
