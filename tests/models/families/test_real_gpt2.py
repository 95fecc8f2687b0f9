"""The published GPT-2, whose tensors have no prefix and whose tokenizer has no chat template."""

import pytest
import torch

from tests.calls import call, complete
from tests.checkpoints import real_checkpoint
from tests.servers import serve

PROMPT = "In 1701, the Théâtre Royal in 東京 kept a GREEN room, where the actors would wait"


@pytest.fixture(scope="module")
def folder():
    return real_checkpoint("openai-community/gpt2")


@pytest.mark.thorough
def test_it_is_served_with_the_tokens_and_logprobs_of_transformers(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with serve(folder) as server:
        choice = complete(server, prompt=PROMPT, max_tokens=12, echo=True, logprobs=0, return_token_ids=True)
        chat = call(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
    assert (chat.status, "chat template" in chat.text) == (400, True)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(PROMPT)
    tokens = torch.tensor(prompt + choice["token_ids"])
    with torch.inference_mode():
        theirs = AutoModelForCausalLM.from_pretrained(folder)(tokens[None]).logits[0, :-1].log_softmax(-1)
    assert choice["token_ids"] == theirs[len(prompt) - 1 :].argmax(-1).tolist()
    assert choice["text"] == tokenizer.decode(tokens)
    ours = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    assert (ours - theirs.gather(1, tokens[1:, None])[:, 0]).abs().max() < 1e-3
