"""What each rank reads and holds, and the layouts that are refused."""

import json
from collections import Counter

import pytest

from greenroom.messages.config import Options
from greenroom.messages.layout import Layout, Rank
from greenroom.models import registry
from greenroom.models.adapters.peft import check_adapter
from greenroom.models.adapters.targets import describe
from greenroom.models.draft import open_multi_token
from greenroom.models.errors import AdapterError, ModelError
from greenroom.models.headers import Entry
from greenroom.models.loading import Checkpoint
from greenroom.models.share import Share
from tests.models.adapters.written import Written
from tests.models.families.cases import families
from tests.models.heads.cases import write_head
from tests.models.quantized.cases import named
from tests.models.shares.layouts import ONE, name_of
from tests.pooling import tiny_pooler

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
MIXTRAL = LLAMA_70B | {"architectures": ["MixtralForCausalLM"], "num_hidden_layers": 4, "num_local_experts": 8}


def build(config, layout=ONE, rank=None, quantization=None):
    return registry.build(json.dumps(config).encode(), "bfloat16", quantization, rank=rank or Rank(layout))


def tiny(family, index=0):
    case = families()[family].CASES[index]
    return {"architectures": [case.architecture]} | case.options


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(
    ("config", "layout"),
    [(LLAMA_70B, Layout(8)), (LLAMA_70B, Layout(2, 2)), (MIXTRAL, Layout(4)), (MIXTRAL, Layout(4, whole_experts=True))],
)
def test_the_ranks_of_a_large_model_hold_equal_shares_of_its_weights_and_pages(config, layout, quantization):
    whole = build(config, quantization=quantization)
    for rank in layout.ranks_of()[0], layout.ranks_of()[-1]:
        _, weights, cache = build(config, rank=rank, quantization=quantization)
        assert weights.size_bytes == pytest.approx(whole.weights.size_bytes / layout.cast_ranks, rel=0.003)
        assert cache.page_bytes == pytest.approx(whole.cache.page_bytes / layout.cast_ranks, abs=4096)
        assert cache.describe() == whole.cache.describe()


def test_replicas_that_share_experts_hold_all_else():
    def sizes(layout):
        declared = build(MIXTRAL, layout).weights.declared
        return [
            sum(x.placement.size_bytes for x in declared if (".experts." in x.parts[0].name) == of) for of in (1, 0)
        ]

    experts, rest = sizes(ONE)
    assert sizes(Layout(replicas=4, whole_experts=True)) == [experts // 4, rest]


def test_a_slice_keeps_one_kv_head_where_slices_outnumber_them():
    assert build(LLAMA_70B, Layout(16)).cache.page_bytes == build(LLAMA_70B, Layout(8)).cache.page_bytes


@pytest.mark.parametrize("layout", [Layout(2), Layout(1, 2)], ids=name_of)
@pytest.mark.parametrize(
    "case", [*named("ct-w4a16", "ct-fp8-block"), pytest.param(families()["llama"].CASES[0], id="plain")]
)
def test_each_rank_reads_and_holds_half_and_together_they_read_all(saved, layout, monkeypatch):
    read, read_into = Counter(), Entry.read_into

    def counting(tensor, views):
        read[tensor.offset_bytes] += sum(map(len, views.values()))
        read_into(tensor, views)

    def load(rank):
        checkpoint = Checkpoint(saved.folder, "auto", rank=rank)
        read.clear()
        checkpoint.load_privately(1)
        return read.copy(), checkpoint.info

    monkeypatch.setattr(Entry, "read_into", counting)
    (all_read, whole), *shares = map(load, [Rank(), *layout.all_ranks])
    for own_read, own in shares:
        assert own_read.total() < 0.53 * all_read.total()
        assert own.weight_bytes < 0.6 * whole.weight_bytes
    assert sum((own_read for own_read, _ in shares), Counter()) >= all_read
    assert len({info.weights_digest for _, info in shares}) == 2


@pytest.mark.parametrize("count", range(1, 12))
def test_the_stages_have_every_layer_once_and_the_last_has_the_fewest(count):
    for stages in range(1, count + 1):
        runs = [Share(rank).layers(count) for rank in Layout(1, stages).ranks_of()]
        assert [layer for run in runs for layer in run] == list(range(count))
        assert len(runs[-1]) == min(map(len, runs)) >= max(map(len, runs)) - 1


@pytest.mark.parametrize(
    ("config", "layout", "message"),
    [
        (LLAMA_70B, Layout(3), "size 3 doesn't .* 64 attention heads and 8 KV heads: .* are 1, 2, 4, 8, 16, 32, 64$"),
        (tiny("llama"), Layout(3), "6 attention heads and 2 KV heads: the sizes that divide it are 1, 2, 6$"),
        (tiny("qwen3_next"), Layout(2), "6 recurrent heads and 3 groups of keys: .* are 1, 6$"),
        (LLAMA_70B, Layout(1, 81), "--pipeline-parallel-size 81 doesn't divide .* 80 layers: it can be at most 80"),
        (tiny("gemma4"), Layout(1, 3), "5 layers, of which the last 4 share their KV: it can be at most 2"),
        (LLAMA_70B, Layout(2, whole_experts=True), "needs a mixture of experts, and LlamaForCausalLM has none"),
        (MIXTRAL, Layout(4, 1, 4, whole_experts=True), "can't deal 8 experts to 16 ranks: .* at most 8"),
        (tiny("fallback"), Layout(1, 2), "the fallback doesn't support --pipeline-parallel-size"),
        (
            tiny("fallback", 2),
            Layout(1, 1, 2, whole_experts=True),
            "the fallback doesn't support experts that replicas",
        ),
        ({"architectures": ["WhisperForConditionalGeneration"]}, Layout(1, 2), "not supported for Whisper"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_those_that_would(config, layout, message):
    with pytest.raises(ModelError, match=message):
        build(config, layout)


def test_an_encoder_has_no_stages(tmp_path):
    tiny_pooler(tmp_path, "BertModel")
    with pytest.raises(ModelError, match="--pipeline-parallel-size is not supported for BertModel"):
        Checkpoint(tmp_path, "auto", rank=Rank(Layout(1, 2)))


def test_a_head_is_refused_in_a_pipeline(save, tmp_path):
    headed = write_head("deepseek", save, tmp_path)
    target = Checkpoint(headed.folder, "auto", rank=Rank(Layout(1, 2)))
    with pytest.raises(ModelError, match="which --pipeline-parallel-size leaves on other ranks"):
        open_multi_token(target, headed.folder, headed.speculation, Options())


@pytest.mark.parametrize("case", [families()["mixtral"].CASES[0]])
def test_no_adapter_changes_experts_that_replicas_share(saved, tmp_path):
    linears = describe(Checkpoint(saved.folder, "auto", rank=Rank(Layout(replicas=2, whole_experts=True))).weights)
    on_attention = Written(saved.model, tmp_path / "attention", r=2, target_modules=["q_proj"])
    check_adapter(on_attention.folder, linears, saved.folder)
    on_experts = Written(saved.model, tmp_path / "experts", r=2, target_modules=[], target_parameters=["down_proj"])
    with pytest.raises(AdapterError, match=r"can't change .*experts.down_proj: with --data-parallel-size"):
        check_adapter(on_experts.folder, linears, saved.folder)
