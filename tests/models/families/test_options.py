"""No option of a config is silently ignored."""

import dataclasses
import json

import pytest

from greenroom.models import registry
from greenroom.models.errors import ModelError
from tests.models.families.cases import families

# What only training, transformers' own caller or the tokenizer reads. A family's file lists its others as NO_EFFECT.
NO_EFFECT = {
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "initializer_range",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "use_cache",
}

OWN = {name: tiny for name, tiny in families().items() if name != "fallback"}  # It leaves options to transformers.

each_family = pytest.mark.parametrize("tiny", OWN.values(), ids=OWN)


def fields_in_transformers(architecture):
    import transformers

    def names(kind):
        return {field.name for field in dataclasses.fields(kind)}

    text_config = getattr(transformers, architecture).config_class().get_text_config()
    return names(type(text_config)) - names(transformers.PreTrainedConfig)


def test_every_architecture_has_a_case():
    covered = {case.architecture for tiny in OWN.values() for case in tiny.CASES}
    assert covered == registry.own_families().keys() - {"WhisperForConditionalGeneration"}  # It continues no text.


@each_family
def test_every_field_is_implemented_or_refused_or_has_no_effect(tiny):
    for architecture in {case.architecture for case in tiny.CASES}:
        config = registry.find_family(architecture).config
        handled = {*config.__struct_encode_fields__, *config.refused_options()}
        assert fields_in_transformers(architecture) - handled - NO_EFFECT - set(tiny.NO_EFFECT) == set()
        assert not handled & set(tiny.NO_EFFECT)


@each_family
def test_a_refused_option_is_named(tiny):
    case = tiny.CASES[0]
    text_options = case.options.get("text_config", case.options)
    for option in registry.find_family(case.architecture).config.refused_options():
        config = {"architectures": [case.architecture], **text_options, option: True}
        with pytest.raises(ModelError, match=f"sets {option}, which is not supported"):
            registry.build(json.dumps(config).encode(), "float32", None)
