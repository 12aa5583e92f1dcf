"""Everything that this package takes from timm's private modules."""

from timm.models._features import FeatureGetterNet, feature_take_indices
from timm.models._helpers import _torch_load as load_weights_only
from timm.models._hub import save_for_hf
from timm.models._input import get_model_args, update_model_args, update_model_input_size
from timm.models._manipulate import checkpoint

__all__ = [
    "FeatureGetterNet",
    "checkpoint",
    "feature_take_indices",
    "get_model_args",
    "load_weights_only",
    "save_for_hf",
    "update_model_args",
    "update_model_input_size",
]
