"""What another package builds a family from. docs/models.md shows how."""

from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.experts import Routing
from greenroom.models.cache import Cache
from greenroom.models.config import AttentionConfig, DecoderConfig
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, Projections, keys_and_values, projections
from greenroom.models.layers.decoder import Block, Decoder
from greenroom.models.layers.experts import Experts, Mixture, Router
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.mlp import GatedMlp, Mlp
from greenroom.models.layers.norms import LayerNorm, RmsNorm
from greenroom.models.layers.standard import StandardConfig, standard_decoder, standard_mlp
from greenroom.models.parts import Part
from greenroom.models.weights import Matrix, Vector, Weights

__all__ = [
    "Attention",
    "AttentionConfig",
    "Block",
    "Cache",
    "Decoder",
    "DecoderConfig",
    "Experts",
    "Family",
    "GatedMlp",
    "LayerNorm",
    "Linear",
    "Matrix",
    "Mixture",
    "Mlp",
    "Model",
    "ModelError",
    "Operations",
    "Part",
    "Projections",
    "RmsNorm",
    "Router",
    "Routing",
    "StandardConfig",
    "Vector",
    "Weights",
    "keys_and_values",
    "projections",
    "standard_decoder",
    "standard_mlp",
]
