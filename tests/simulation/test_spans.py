"""What media and whole spans cost, counted on the toy model."""

from msgspec.structs import replace

from greenroom.messages.cast import Actor
from tests.simulation.calm import Calm
from tests.toy_media import BLUE, PATCHES_PER_TOKEN, RED, WHOLE_BLUE, WHOLE_RED


def patches_by_step(calm):
    return [sum(span.patches for span in spans) for spans in calm.world.model.encoded]


def test_only_the_text_before_another_picture_is_shared():
    calm, clients = Calm(), []
    before, after = calm.prompt(20), calm.prompt(21)
    for picture in (RED, BLUE, RED):
        clients.append(calm.ask(before + (picture,) * 24 + after, max_tokens=2))
        calm.finish()
    assert [client.deltas[0].cached_tokens for client in clients] == [0, 16, 64]
    assert [span.digest for spans in calm.world.model.encoded for span in spans] == [str(RED), str(BLUE)]


def test_a_picture_is_encoded_once_wherever_it_stands_and_however_it_is_chunked():
    calm = Calm(step_tokens=5)
    for tokens in (3, 9, 30):
        calm.ask(calm.prompt(tokens) + (RED,) * 24 + calm.prompt(2), max_tokens=2)
    calm.finish()
    assert patches_by_step(calm) == [24 * PATCHES_PER_TOKEN]


def test_the_least_recently_used_picture_leaves_a_full_cache():
    calm = Calm(encoded_tokens=20)
    for picture in (RED, BLUE, RED, WHOLE_RED, RED, BLUE):
        calm.ask(calm.prompt(3) + (picture,) * 10 + calm.prompt(1), max_tokens=1)
        calm.finish()
    assert [int(spans[0].digest) for spans in calm.world.model.encoded] == [RED, BLUE, WHOLE_RED, BLUE]


def test_a_step_encodes_its_budget_or_one_piece_while_a_stream_goes_on():
    calm = Calm(step_tokens=200, step_patches=10 * PATCHES_PER_TOKEN)
    steps_before, stream = calm.scheduler.steps, calm.ask(calm.prompt(3), max_tokens=60)
    calm.run_until(lambda: stream.deltas)
    pictures = [(RED, 4), (BLUE, 5), (RED, 6), (BLUE, 20), (RED, 7)]
    calm.ask((*(token for token, count in pictures for _ in range(count)), 2), max_tokens=1)
    calm.finish()
    assert patches_by_step(calm) == [tokens * PATCHES_PER_TOKEN for tokens in (9, 6, 20, 7)]
    assert calm.scheduler.steps == steps_before + 60


def test_one_picture_does_not_wait_for_all_of_an_earlier_prompts():
    calm = Calm(senses=True, step_patches=1, encoded_tokens=0, context_tokens=512)
    calm.ask((*(token for tokens in range(1, 21) for token in (RED,) * tokens + (2,)),), max_tokens=1)
    calm.run_until(lambda: calm.world.model.encoded)
    calm.ask((BLUE,) * 4 + (2,), max_tokens=1)
    calm.finish()
    order = [int(span.digest) for spans in calm.world.model.encoded for span in spans]
    assert len(order) >= 21 and order.index(BLUE) < 10


def test_a_new_executor_is_known_to_have_an_empty_cache():
    calm = Calm(step_tokens=200, step_patches=1)
    pictures = (RED,) * 4 + (BLUE,) * 4 + (2,)
    calm.ask(pictures, max_tokens=1)
    calm.finish()
    calm.world.kill(calm.world.player(Actor.EXECUTOR))
    calm.world.run_until_quiet()
    calm.ask(pictures, max_tokens=1)
    calm.finish()
    assert patches_by_step(calm) == [4 * PATCHES_PER_TOKEN] * 4


def test_a_whole_span_longer_than_a_step_is_not_starved_by_streams():
    calm = Calm(step_tokens=8, whole_tokens=40)
    streams = [calm.ask(calm.prompt(2), max_tokens=100) for _ in range(6)]
    calm.run_until(lambda: all(stream.deltas for stream in streams))
    looker = calm.ask((WHOLE_RED,) * 40 + (WHOLE_BLUE,) * 40 + (2,), max_tokens=1)
    calm.run_until(lambda: looker.outcome)
    assert not any(stream.outcome for stream in streams)
    calm.finish()


def test_a_step_overdraws_its_budget_by_no_more_than_one_whole_span():
    calm = Calm(step_tokens=8, whole_tokens=40, step_patches=1000)
    for tokens in range(40, 32, -1):  # The eldest and the shortest each get a share.
        calm.ask((WHOLE_RED,) * tokens + (2,), max_tokens=1)
    calm.finish()
    assert 40 <= calm.world.model.largest_step_tokens < 8 + 40


def test_a_match_may_end_inside_a_whole_span():
    calm = Calm(whole_tokens=40)
    picture = calm.prompt(3) + (WHOLE_RED,) * 40
    first = calm.ask(picture + calm.prompt(10), max_tokens=3)
    calm.finish()
    second = calm.clients.ask(replace(first.request, prompt=replace(first.request.prompt, ids=(*picture, 2))))
    calm.finish()
    assert (second.outcome, second.deltas[0].cached_tokens) == ("finished", 32)
