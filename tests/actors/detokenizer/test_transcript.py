import pytest
from tokenizers import Tokenizer, decoders, models

from greenroom.actors.detokenizer.transcript import Transcript
from greenroom.messages.requests import Stopping
from greenroom.models.vocabulary import Vocabulary, load_vocabulary, vocabulary_of

CAT = 2644


def transcribe(vocabulary, ids, **stopping):
    transcript, added = Transcript(vocabulary, Stopping(len(ids), **stopping)), []
    for token in ids:
        added.append(transcript.add(token))
        if added[-1].finish_reason:
            return added
    raise AssertionError("it never ended")


def texts(added):
    return [one.text for one in added]


@pytest.fixture(scope="module")
def smol(real_model):
    return load_vocabulary(real_model)


def test_a_character_in_three_tokens_goes_out_whole(smol):
    assert texts(transcribe(smol, [173, 220, 122])) == ["", "", "€"]


def test_an_answer_that_ends_inside_a_character_is_valid_text(smol):
    assert texts(transcribe(smol, [173, 220])) == ["", "\ufffd"]


def test_every_token_reads_as_the_tokenizer_decodes_it(smol, real_model):
    ids = list(range(len(smol.pieces)))
    expected = Tokenizer.from_file(str(real_model / "tokenizer.json")).decode(ids, skip_special_tokens=False)
    assert "".join(texts(transcribe(smol, ids, skip_special=False))) == expected


def test_the_first_space_is_kept_though_a_sentencepiece_decoder_drops_it():
    tokenizer = Tokenizer(models.BPE({"▁cat": 0, "<0xE2>": 1, "<0x82>": 2, "<0xAC>": 3}, [], byte_fallback=True))
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(stages)
    assert tokenizer.decode([0, 0]) == "cat cat"
    assert texts(transcribe(vocabulary_of(tokenizer), [0, 0, 1, 2, 3])) == [" cat", " cat", "", "", "€"]


def test_a_stop_string_across_tokens_cuts_the_text_where_it_starts(smol):
    added = transcribe(smol, [CAT] * 6, strings=("t cat c",))
    assert texts(added) == [" ca", "", ""]
    assert (added[-1].finish_reason, added[-1].stop_reason) == ("stop", "t cat c")


def test_text_held_for_a_stop_string_that_never_completes_is_given_in_the_end(smol):
    added = transcribe(smol, [CAT] * 6, strings=(" cat dog",))
    assert ("".join(texts(added)), added[-1].finish_reason) == (" cat" * 6, "length")


def test_no_stop_string_ends_an_answer_within_min_tokens(smol):
    assert "".join(texts(transcribe(smol, [CAT] * 6, strings=("at",), min_tokens=2))) == " cat cat c"


def test_no_more_is_held_than_the_longest_start_of_a_stop_string():
    added = transcribe(Vocabulary([b"a", b"b", b"x"]), [0, 1, 0, 1, 0, 0, 2], strings=("abac", "baax"), min_tokens=7)
    assert texts(added) == ["", "", "", "ab", "", "a", "baax"]


@pytest.mark.parametrize(("skip_special", "text"), [(True, " cat cat"), (False, " cat<|im_start|> cat")])
def test_special_tokens_are_shown_only_if_asked_for(smol, skip_special, text):
    assert "".join(texts(transcribe(smol, [CAT, 1, CAT], skip_special=skip_special))) == text
