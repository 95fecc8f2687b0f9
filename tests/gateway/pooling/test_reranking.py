"""ms-marco-MiniLM-L6-v2 through HTTP, against sentence-transformers."""

import numpy as np
import pytest

from tests.description import check_post
from tests.pooling import LONG_TEXT, MS_MARCO, SCORE_TOLERANCE, TEXTS
from tests.servers import ONE_THREAD, serve

QUERY = "How many people live in BERLIN?"
DOCUMENTS = [*TEXTS, ""]


@pytest.fixture(scope="module")
def shared_server():
    with serve(MS_MARCO, *ONE_THREAD) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(MS_MARCO, device="cpu")


@pytest.fixture
def score(post):
    return lambda **body: [item["score"] for item in post("/score", **body)["data"]]


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=SCORE_TOLERANCE, rtol=0)


def test_scores_agree_and_have_the_same_bits_alone(score, reference):
    scores = score(text_1=QUERY, text_2=DOCUMENTS)
    assert_close(scores, reference.predict([(QUERY, document) for document in DOCUMENTS]))
    assert scores == [score(queries=QUERY, items=document)[0] for document in DOCUMENTS]
    assert_close(score(data_1=TEXTS[:2], data_2=TEXTS[2:4]), reference.predict([TEXTS[0:3:2], TEXTS[1:4:2]]))


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_the_best_documents_come_first_with_their_own_fields(post, reference, path):
    documents = [{"text": text, "id": index} if index % 2 else text for index, text in enumerate(TEXTS)]
    reply, expected = post(path, query=QUERY, documents=documents, top_n=3), reference.rank(QUERY, TEXTS, top_k=3)
    assert [result["index"] for result in reply["results"]] == [result["corpus_id"] for result in expected]
    assert_close([result["relevance_score"] for result in reply["results"]], [result["score"] for result in expected])
    assert reply["results"][0]["document"] == documents[5]
    assert reply["usage"]["total_tokens"] == sum(map(len, reference.tokenizer([QUERY] * 6, TEXTS)["input_ids"]))


def test_documents_may_be_left_out_and_ties_keep_their_order(post):
    results = post("/v1/rerank", query=QUERY, documents=["Hi", "Hi"], top_n=9, return_documents=False)["results"]
    assert [(result["index"], "document" in result) for result in results] == [(0, False), (1, False)]


def test_a_long_pair_is_cut_only_if_asked(post, score, reference):
    pair = {"text_1": LONG_TEXT, "text_2": f"{TEXTS[-1]} {LONG_TEXT}"}
    assert "512 tokens, and `text_2` has" in post("/score", 400, **pair)["message"]
    assert_close(score(**pair, truncate_prompt_tokens=-1), reference.predict([tuple(pair.values())]))
    assert score(text_1=QUERY, text_2=LONG_TEXT, max_tokens_per_doc=2) == score(text_1=QUERY, text_2="river 0")


def test_a_text_or_a_pair_is_classified(post, score):
    alone, paired = post("/classify", input=["Hi", [QUERY, "Hi"]])["data"]
    assert paired == {"index": 1, "label": "LABEL_0", "probs": score(text_1=QUERY, text_2="Hi"), "num_classes": 1}
    assert alone["probs"] != paired["probs"]


@pytest.mark.parametrize(
    ("path", "body", "param", "complaint"),
    [
        ("/v1/rerank", {"query": "", "documents": ["a"]}, "query", "is empty"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "from 1 to 2048"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"image": "b"}]}, "documents", "`documents[1]` must be"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n", ">= 0"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields", "title"),
        ("/v1/rerank", {"query": "a" * 10_000, "documents": ["a"] * 2000}, "query", "so many documents"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1", "one for each of the 3"),
        ("/score", {"text_1": "a"}, "text_2", "exactly one of"),
        ("/classify", {"input": [["a", "b", "c"]]}, "input", "a pair of texts"),
        ("/classify", {"input": "a", "dimensions": 1}, "dimensions", "makes embeddings"),
        ("/v1/embeddings", {"input": "a"}, "model", "classifies or scores"),
    ],
)
def test_bad_input_is_named(post, path, body, param, complaint):
    error = post(path, 400, **body)
    assert (error["param"], complaint in error["message"]) == (param, True), error


@pytest.mark.parametrize("path", ["/rerank", "/score", "/classify"])
def test_a_reply_fits_the_description(server, path):
    check_post(server, path, {"query": QUERY, "queries": QUERY, "documents": ["Hi"], "input": "Hi"})
