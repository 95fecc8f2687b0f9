"""all-MiniLM-L6-v2 through HTTP, against sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.commands import command
from tests.costs import cheaply
from tests.description import check_post
from tests.pooling import LONG_TEXT, MINI_LM, TEXTS, VECTOR_TOLERANCE
from tests.servers import ONE_THREAD, serve

QUEUE = 64
BAD = [
    ({"input": [[101, 90000, 102]]}, "input", "`input[0]` has the token id 90000"),
    ({"input": [-1]}, "input", "token id -1"),
    ({"input": ""}, "input", "is empty"),
    ({"input": []}, "input", "is empty"),
    ({"input": [[]]}, "input", "is empty"),
    ({"input": ["Hi", ""]}, "input", "`input[1]` is empty"),
    ({"input": " ", "add_special_tokens": False}, "input", "is empty"),
    ({"input": [["a", "b"]]}, "input", "a text or a list of token ids"),
    ({"input": [1.5]}, "input", "must be a string"),
    ({"input": ["Hi"] * 2049}, "input", "from 1 to 2048"),
    ({"input": "a" * 2_000_001, "truncate_prompt_tokens": -1}, "input", "2000001 bytes"),
    ({"input": ["Hi", LONG_TEXT]}, "input", "maximum context length is 256 tokens, and `input[1]` has 402"),
    ({"input": "word " * 399_999}, "input", "256 tokens, and `input` has far more"),
    ({}, "input", "missing"),
    ({"input": "Hi", "dimensions": 385}, "dimensions", "384 dimensions"),
    ({"input": "Hi", "dimensions": 0}, "dimensions", ">= 1"),
    ({"input": "Hi", "encoding_format": "int8"}, "encoding_format", "int8"),
    ({"input": "Hi", "embed_dtype": "float16"}, "embed_dtype", "float16"),
    ({"input": "Hi", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
    ({"input": "Hi", "prompt_name": "query"}, "prompt_name", "no prompt named `query`"),
    ({"messages": [{"role": "user", "content": "Hi"}]}, "messages", "not supported"),
]


@pytest.fixture(scope="module")
def shared_server():
    with serve(MINI_LM, *ONE_THREAD, "--max-num-queued-reqs", QUEUE) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINI_LM, device="cpu")


@pytest.fixture
def embed(server):
    def embed(given, **options):
        return [item.embedding for item in client.embeddings.create(model=MINI_LM, input=given, **options).data]

    with server.client() as client:
        yield embed


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=VECTOR_TOLERANCE, rtol=0)


def test_the_reference_agrees_in_either_encoding(embed, reference):
    assert_close(embed(TEXTS), reference.encode(TEXTS))
    assert embed(TEXTS, encoding_format="float") == embed(TEXTS)


def test_the_reply_is_openais_and_token_ids_give_the_same(server, post, embed, reference):
    ids = reference.tokenizer(TEXTS)["input_ids"]
    reply = openai.types.CreateEmbeddingResponse.model_validate(post("/v1/embeddings", input=TEXTS))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (MINI_LM, *[sum(map(len, ids))] * 2)
    assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(embed(ids)))
    assert embed(ids[1]) == embed(TEXTS[1])
    assert post("/tokenize", prompt=TEXTS[2])["tokens"] == ids[2]


def test_fewer_dimensions_are_normalized_again(embed, reference):
    assert_close(embed(TEXTS, dimensions=32), reference.encode(TEXTS, truncate_dim=32, normalize_embeddings=True))
    [raw] = np.array(embed("Hi", extra_body={"normalize": False}))
    assert np.linalg.norm(raw) > 2
    assert_close([raw / np.linalg.norm(raw)], embed("Hi"))


def test_a_long_text_is_cut_at_256_tokens_only_if_asked(embed, post, reference):
    reply = post("/v1/embeddings", input=LONG_TEXT, truncate_prompt_tokens=-1)
    assert reply["usage"]["prompt_tokens"] == 256
    assert_close(reply["data"][0]["embedding"], reference.encode(LONG_TEXT))
    ids, cut = reference.tokenizer(LONG_TEXT)["input_ids"], {"truncate_prompt_tokens": 6}
    assert embed(LONG_TEXT, extra_body=cut) == embed(ids, extra_body=cut) == embed("river 0 stone 1")
    assert embed(LONG_TEXT, extra_body=cut | {"truncation_side": "left"}) == embed("cloud 198 engine 199")
    with pytest.raises(openai.BadRequestError, match="256 tokens"):
        embed(LONG_TEXT)


def test_bad_input_is_refused_beside_requests_that_keep_their_bits(server, post, embed):
    alone = [embed(text)[0] for text in TEXTS]
    with ThreadPoolExecutor(1) as pool:
        for number, (body, param, complaint) in enumerate(BAD):
            bystander = pool.submit(embed, TEXTS[number % 5 :: 2])
            with cheaply(server):
                error = post("/v1/embeddings", 400, **body)
            assert (error["param"], complaint in error["message"]) == (param, True), error
            assert bystander.result() == alone[number % 5 :: 2]


def test_requests_with_more_inputs_than_the_queue_holds_share_it(server, post, embed):
    numbers, steps = [str(number) for number in range(3 * QUEUE)], server.state("scheduler")["steps"]
    with ThreadPoolExecutor(2) as pool:
        forwards, backwards = pool.map(embed, [numbers, numbers[::-1]])
    assert forwards == backwards[::-1]
    assert server.state("scheduler")["steps"] - steps < len(numbers), "inputs share steps"
    assert forwards[::19] == embed(numbers[::19])
    assert f"`input[{QUEUE}]` has" in post("/v1/embeddings", 400, input=[*numbers[:QUEUE], LONG_TEXT])["message"]


def test_half_an_emoji_is_read_as_a_replacement(post):
    halved, replaced = (post("/v1/embeddings", input=f"cut {text} here")["data"] for text in ("\ud83c", "\ufffd"))
    assert halved == replaced


def test_an_encoder_reads_no_cache(post):
    first, second = (post("/v1/embeddings", input=TEXTS[-1], cache_salt="a") for _ in range(2))
    assert (second["data"], second["usage"]["prompt_tokens_details"]) == (first["data"], {"cached_tokens": 0})


def test_a_score_is_the_cosine(post, reference):
    vectors = reference.encode(TEXTS)
    scores = [item["score"] for item in post("/score", text_1=TEXTS[1], text_2=TEXTS)["data"]]
    assert_close(scores, vectors @ vectors[1])
    paired = post("/v1/score", queries=TEXTS[:2], documents=TEXTS[2:4])["data"]
    assert_close([item["score"] for item in paired], (vectors[:2] * vectors[2:4]).sum(1))
    [best] = post("/v1/rerank", query=TEXTS[1], documents=TEXTS, top_n=1)["results"]
    assert (best["index"], best["relevance_score"]) == (1, scores[1])


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_a_reply_fits_the_description(server, encoding):
    check_post(server, "/v1/embeddings", {"input": "Hi", "encoding_format": encoding})


def test_other_routes_and_models_are_refused(post):
    assert "takes a `prompt`" in post("/tokenize", 400, messages=[{"role": "user", "content": "Hi"}])["message"]
    assert "makes embeddings" in post("/classify", 400, input="Hi")["message"]
    assert "makes embeddings" in post("/v1/completions", 400, prompt="Hi")["message"]
    assert post("/v1/embeddings", 404, input="Hi", model="another")["code"] == "model_not_found"


def test_a_batch_file_may_embed_score_and_rerank(server, post, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS[:2]},
        "/score": {"text_1": "Hi", "text_2": TEXTS[:2]},
        "/v1/rerank": {"query": "Hi", "documents": TEXTS[:2]},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    command("batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--url", server.url)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    unstamped = {"id": None, "created": None}
    assert [row["response"]["body"] | unstamped for row in rows] == [
        post(url, **body) | unstamped for url, body in bodies.items()
    ]
