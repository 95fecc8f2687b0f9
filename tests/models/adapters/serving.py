"""An adapter's way from its folder to logprobs, with no actors."""

from greenroom.models.adapters.peft import check_adapter
from greenroom.models.adapters.targets import describe
from greenroom.models.loading import Checkpoint
from tests.models.families.scoring import score


def check(folder, base_folder):
    check_adapter(folder, describe(Checkpoint(base_folder, "float32").weights), base_folder)


def runner_with(arena, *folders, **settings):
    runner = arena.runner(**{"threads": 1, "max_model_len": 128, "adapter_slots": len(folders)} | settings)
    for slot, folder in enumerate(folders):
        runner.adapters.place(slot, runner.adapters.read(folder))
    return runner


def errors_of(arena, written, tokens):
    """Of the logprobs against peft's, as shares of how far the adapter moves them on average."""
    runner = runner_with(arena, written.folder)
    ids, logprobs = score(arena, runner, tokens, adapter=0)
    expected = written.logprobs(tokens).gather(1, ids)
    with written.model.disable_adapter():
        moved = (expected - written.logprobs(tokens).gather(1, ids)).abs().mean()
    return (logprobs - expected).abs() / moved
