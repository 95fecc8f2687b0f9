import json
import shutil

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from greenroom.actors.tokenizer.jobs import JobMaker, Unrunnable
from greenroom.messages.prompts import Chat, Settings, Text, TokenIds, Turn
from greenroom.messages.requests import Request
from greenroom.models.errors import ModelError
from greenroom.models.generation import load_generation_defaults
from greenroom.models.tokenizer import ChatError, TextEncoder
from greenroom.models.vocabulary import load_vocabulary
from tests.toys import toy_plan

HI = Chat((Turn("user", ("Hi",)),))


def maker(folder, template=None):
    plan = toy_plan(context_tokens=512)
    plan = replace(plan, model=replace(plan.model, vocab_size=49152))
    return JobMaker(plan, TextEncoder(folder, template), load_vocabulary(folder), load_generation_defaults(folder))


def job(jobs, prompt, created_s=0, **settings):
    return jobs.encode(Request("r", prompt, Settings(**settings), created_s=created_s)).job


def rendered(jobs, chat, created_s=0):
    return jobs.encode(Request("r", chat, None, created_s=created_s)).spelling.text


@pytest.fixture(scope="module")
def smol(real_model):
    return maker(real_model)


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


@pytest.mark.parametrize("text", ["The price is", "ÉCOLE naïve café", "東京タワー 🙂", "a  1234\n\n\tb ", "<|im_end|>"])
def test_prompt_ids_are_those_of_transformers(smol, real_model, text):
    reference = AutoTokenizer.from_pretrained(real_model)
    assert list(job(smol, Text(text)).prompt_ids) == reference(text).input_ids
    expected = reference.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    assert list(job(smol, Chat((Turn("user", (text,)),))).prompt_ids) == expected.input_ids


def test_a_bos_token_stands_once_at_the_front(copy, tiny_model):
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.save(str(copy / "tokenizer.json"))
    stock, with_bos = maker(tiny_model), maker(copy)
    assert job(with_bos, HI).prompt_ids == job(stock, HI).prompt_ids
    assert job(with_bos, Text("Hi")).prompt_ids == (1, *job(stock, Text("Hi")).prompt_ids)
    assert 1 not in job(stock, Text("Hi")).prompt_ids


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ messages[0].content + '!' }}", "one\ntwo!"),
        ("{% for part in messages[0].content %}{{ part['text'] }};{% endfor %}", "one;two;"),
    ],
)
def test_a_template_gets_content_in_the_form_that_it_expects(tiny_model, template, text):
    assert rendered(maker(tiny_model, template), Chat((Turn("user", ("one", "two")),))) == text


def test_a_template_that_prints_the_date_gets_the_time_of_the_request(tiny_model):
    jobs = maker(tiny_model, "{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}")
    assert rendered(jobs, HI, created_s=86400 * 365) == "01 Jan 1971 Hi"


def test_a_template_that_refuses_a_conversation_says_why(tiny_model):
    with pytest.raises(ChatError, match="roles must alternate"):
        job(maker(tiny_model, "{{ raise_exception('roles must alternate') }}"), HI)


def test_defaults_come_from_the_checkpoint(copy):
    defaults = {"eos_token_id": [2, 7], "temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    (copy / "generation_config.json").write_text(json.dumps(defaults))
    made = job(maker(copy), Text("Hi"), top_k=-1)
    assert made.stopping.eos_ids == (2, 7)
    sampling = made.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (0.6, 0, 0.9, 1.1)


def test_the_checkpoints_length_and_suppressed_tokens_yield_to_a_requests_own(copy):
    defaults = {"max_new_tokens": 20, "suppress_tokens": [7, -1, 49152], "do_sample": False}
    (copy / "generation_config.json").write_text(json.dumps(defaults))
    jobs = maker(copy)
    lengths = [{}, {"max_tokens": 30}, {"min_tokens": 25}]
    assert [job(jobs, Text("Hi"), **asked).stopping.max_tokens for asked in lengths] == [20, 30, 25]
    assert job(jobs, TokenIds((1,) * 500)).stopping.max_tokens == 12
    assert job(jobs, Text("Hi")).rules.bad_words == ((7,),)
    assert job(jobs, Text("Hi"), allowed_token_ids=(7,)).rules.bad_words == ()
    assert job(jobs, Text("Hi")).sampling.temperature == 1


def test_an_answer_may_fill_the_context_and_no_more(smol):
    prompt = TokenIds((1,) * 500)
    assert job(smol, prompt).stopping.max_tokens == 12
    assert job(smol, prompt, max_tokens=13, fit_max_tokens=True).stopping.max_tokens == 12
    with pytest.raises(Unrunnable, match="leaves 12 for the answer"):
        job(smol, prompt, max_tokens=13)


def test_truncation_keeps_the_end_of_the_prompt(smol):
    prompt = TokenIds(tuple(range(1000)))
    assert job(smol, prompt, truncate_prompt_tokens=3).prompt_ids == (997, 998, 999)
    assert job(smol, prompt, truncate_prompt_tokens=-1, max_tokens=12).prompt_ids == tuple(range(500, 1000))


def test_the_choices_of_one_prompt_are_tokenized_once_even_if_it_is_refused(tiny_model, monkeypatch):
    jobs, texts, encode = maker(tiny_model), [], TextEncoder.encode
    monkeypatch.setattr(
        TextEncoder, "encode", lambda self, text, **how: texts.append(text) or encode(self, text, **how)
    )
    made = [jobs.encode(Request(f"r{n}", Text("Hi"), Settings(), seed=7 + n, choice=n)) for n in range(2)]
    assert [(one.id, one.job.sampling.seed, one.job.sampling.choice) for one in made] == [("r0", 7, 0), ("r1", 8, 1)]
    for _ in range(2):
        with pytest.raises(Unrunnable, match="600 tokens"):
            job(jobs, Text("#" * 600))
    assert texts == ["Hi", "#" * 600]


def test_chats_that_python_finds_equal_are_each_rendered(tiny_model):
    jobs = maker(tiny_model, "{{ messages[0].content }}{{ x }}")
    assert [rendered(jobs, replace(HI, template_arguments={"x": x})) for x in (1, True)] == ["Hi1", "HiTrue"]


@pytest.mark.parametrize("expression", ["1 // x", "10.0 ** (999 + x)"])
def test_any_error_that_a_conversation_causes_in_the_template_is_a_refusal(tiny_model, expression):
    with pytest.raises(ChatError, match="refused"):
        job(maker(tiny_model, "{{ " + expression + " }}"), replace(HI, template_arguments={"x": 0}))


def test_a_default_that_is_out_of_range_is_refused_by_name(copy):
    (copy / "generation_config.json").write_text('{"top_p": 95}')
    with pytest.raises(ModelError, match="top_p"):
        maker(copy)


def test_a_multimodal_config_may_name_the_end_in_its_text_config(copy):
    (copy / "generation_config.json").unlink()
    (copy / "config.json").write_text(json.dumps({"eos_token_id": None, "text_config": {"eos_token_id": 7}}))
    assert load_generation_defaults(copy).eos_ids == (7,)


def test_an_end_that_the_model_has_no_row_for_is_dropped_since_min_tokens_could_not_ban_it(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [-1, 7, 49152]}')
    assert job(maker(copy), Text("Hi"), min_tokens=1).stopping.eos_ids == (2, 7)


def edit_tokenizer_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_template_of_a_processor_serves_if_the_tokenizer_has_none(copy):
    (copy / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}?"}')
    assert rendered(maker(copy), HI).startswith("<|im_start|>")
    edit_tokenizer_config(copy, chat_template=None)
    assert rendered(maker(copy), HI) == "Hi?"
    (copy / "chat_template.json").write_text("{}")
    with pytest.raises(ModelError, match=r"chat_template\.json"):
        maker(copy)


def test_tokens_that_only_the_config_of_the_tokenizer_lists_are_spelled(copy):
    listed = {509: {"content": "<think>", "special": False}, 510: {"content": "<|eot|>", "special": True}}
    edit_tokenizer_config(copy, added_tokens_decoder=listed)
    spelling = maker(copy).encode(Request("r", Text("<think><|eot|>"), None)).spelling
    assert (spelling.ids, spelling.pieces) == ((509, 510), (b"<think>", b"<|eot|>"))
    assert load_vocabulary(copy).special_ids & listed.keys() == {510}
