import numpy as np
import pytest

from greenroom import Engine, InvalidRequestError
from tests.loras import write_adapter
from tests.models.pooling.rig import Rig, vectors
from tests.pooling import TEXTS, tiny_pooler, tiny_qwen3_embedding

SMALL = {"threads": 1, "kv_cache_memory_bytes": "8M"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_qwen3_embedding(folder := tmp_path_factory.mktemp("embedder"))
    return folder


@pytest.fixture(scope="module")
def engine(folder, tmp_path_factory):
    adapters = {"red": write_adapter(tmp_path_factory.mktemp("red"), folder)}
    with Engine(folder, **SMALL, max_num_batched_tokens=24, max_num_queued_reqs=4, lora_modules=adapters) as engine:
        yield engine


def embeddings(results):
    return [result.outputs.embedding for result in results]


async def test_chunks_and_the_cache_change_no_bit(engine, folder):
    results = engine.embed(TEXTS)
    assert embeddings(results) == vectors(folder, TEXTS).tolist()
    again = await engine.aembed([np.array(result.prompt_token_ids) for result in results])
    assert again == results
    assert again[-1].num_cached_tokens > 200
    assert engine.embed(TEXTS[1]) == engine.embed({"prompt": TEXTS[1]}) == results[1:2]
    assert engine.embed([]) == []


def test_a_salt_or_an_adapter_keeps_its_pages_apart(engine):
    options = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"cache_salt": "a"}, {"model": "red"}]
    results = [engine.embed(list(range(100, 200)), **own)[0] for own in options]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 96, 0]
    assert [result == results[0] for result in results] == [True, True, True, True, False]


async def test_a_query_is_scored_with_its_prompt(engine):
    [query], documents = embeddings(engine.embed("Hi", prompt_name="query")), embeddings(engine.embed(TEXTS))
    scores = [result.outputs.score for result in engine.score("Hi", TEXTS)]
    assert scores == pytest.approx(np.array(documents) @ query, abs=1e-12)
    assert await engine.ascore(["Hi"] * len(TEXTS), iter(TEXTS)) == engine.score("Hi", TEXTS)
    best = await engine.arerank("Hi", TEXTS, top_n=2)
    assert best == engine.rerank("Hi", TEXTS)[:2]
    assert [(x.relevance_score, x.document) for x in best] == sorted(zip(scores, TEXTS, strict=True))[:-3:-1]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda engine: engine.generate("Hi"), "generates no text"),
        (lambda engine: engine.chat([{"role": "user", "content": "Hi"}]), "generates no text"),
        (lambda engine: engine.classify("Hi"), "`classify` needs a model that can classify"),
        (lambda engine: engine.embed(["Hi", ""]), "Prompt 1: `prompt` is empty"),
        (lambda engine: engine.embed([*TEXTS, [509]]), "Prompt 6: `prompt` has the token id 509"),
        (lambda engine: engine.embed("Hi", dimensions=0), "dimensions"),
        (lambda engine: engine.score("Hi", ["Hi", None]), "Prompt 1"),
        (lambda engine: engine.rerank("Hi", ["Hi", "1" * 500]), r"Prompt 1: .* `documents\[1\]` has 502"),
    ],
)
def test_a_bad_call_says_why(engine, call, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        call(engine)


def test_a_misspelt_option_is_a_type_error(engine):
    with pytest.raises(TypeError, match="no option 'dimension'"):
        engine.embed("Hi", dimension=3)


@pytest.mark.thorough
async def test_a_classifier_names_the_likeliest_label(tmp_path):
    tiny_pooler(tmp_path, "BertForSequenceClassification", id2label=dict(enumerate("abc")))
    with Engine(tmp_path, **SMALL) as engine, Rig(tmp_path) as rig:
        results, expected = engine.classify(TEXTS), rig.vectors(TEXTS)
        assert [(x.outputs.probs, x.outputs.label) for x in results] == [
            (x.tolist(), "abc"[x.argmax()]) for x in expected
        ]
        [paired] = await engine.aclassify([("Hi", "Ho")])
        assert paired.prompt_token_ids.count(2) == 2
        with pytest.raises(InvalidRequestError, match="one label, and this has 3"):
            engine.score("Hi", "Ho")
