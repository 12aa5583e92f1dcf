"""Two checkpoints that were published for transformers, as the timm models that `convert` takes."""

import json
import re
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

_RENAMES = {
    r"^vit\.": "",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^classifier": "head",
}


def dinov2_small(**model_args: Any) -> nn.Module:
    """facebook/dinov2-small (Apache-2.0)."""
    return _load(timm.create_model("vit_small_patch14_dinov2.lvd142m", **model_args), "facebook/dinov2-small")


def google_vit_base() -> nn.Module:
    """google/vit-base-patch16-224 (Apache-2.0), with its class names."""
    repo = "google/vit-base-patch16-224"
    config = json.loads(Path(hf_hub_download(repo, "config.json")).read_bytes())
    model = timm.create_model("vit_base_patch16_224.orig_in21k_ft_in1k")
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = config["layer_norm_eps"]
    model.pretrained_cfg["label_names"] = [config["id2label"][str(index)] for index in range(model.num_classes)]
    return _load(model, repo)


def _load(model: nn.Module, repo: str) -> nn.Module:
    state: dict[str, Tensor] = {}
    for key, tensor in load_file(hf_hub_download(repo, "model.safetensors")).items():
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    state.pop("mask_token", None)
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    model.load_state_dict(checkpoint_filter_fn(state, model))
    return model.eval()
