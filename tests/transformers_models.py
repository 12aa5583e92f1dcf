"""Small random transformers models, with settings other than the defaults."""

import transformers
from support import sharpen

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
VIT = SHAPE | {"intermediate_size": 50, "layer_norm_eps": 0.01}
DINOV2 = SHAPE | {"mlp_ratio": 3, "layer_norm_eps": 0.01}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "image_size": 16, "patch_size": 2, "window_size": 4}
SAM = SHAPE | {"image_size": 20, "window_size": 3, "global_attn_indexes": [1], "output_channels": 8, "num_pos_feats": 4}
SAM |= {"mlp_dim": 48, "layer_norm_eps": 0.01, "hidden_act": "relu"}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
PAIR = {"vision_config": VIT, "text_config": TEXT | {"bos_token_id": 0, "eos_token_id": 1}}
LABELS = ["ä", "b c", "d"]
CASES = {
    "vit": ("ViTForImageClassification", VIT | {"hidden_act": "relu", "qkv_bias": False}),
    "vit-bare": ("ViTModel", VIT | {"image_size": [18, 24], "num_channels": 1, "hidden_act": "gelu_new"}),
    "deit": ("DeiTForImageClassification", VIT | {"hidden_act": "swish"}),
    "beit": ("BeitForImageClassification", VIT | {"use_relative_position_bias": True}),
    "beit-both-tables": (
        "BeitForImageClassification",
        VIT
        | {"use_relative_position_bias": True, "use_shared_relative_position_bias": True, "use_mean_pooling": False},
    ),
    "beit-bare": ("BeitModel", VIT | {"use_absolute_position_embeddings": True, "layer_scale_init_value": 0.0}),
    "beit-shared": ("BeitModel", VIT | {"use_shared_relative_position_bias": True, "use_mask_token": True}),
    "dinov2": ("Dinov2ForImageClassification", DINOV2 | {"hidden_act": "quick_gelu"}),
    "dinov2-bare": ("Dinov2Model", DINOV2 | {"use_swiglu_ffn": True, "qkv_bias": False}),
    "dinov2-registers": (
        "Dinov2WithRegistersForImageClassification",
        DINOV2 | {"num_register_tokens": 3, "use_swiglu_ffn": True},
    ),
    "dinov3": ("DINOv3ViTModel", VIT | {"rope_theta": 30.0, "num_register_tokens": 2, "mlp_bias": False}),
    "dinov3-gated": (
        "DINOv3ViTModel",
        VIT | {"use_gated_mlp": True, "hidden_act": "silu", "key_bias": True, "query_bias": False, "proj_bias": False},
    ),
    "swin": ("SwinForImageClassification", SWIN | {"mlp_ratio": 2.5, "qkv_bias": False, "hidden_act": "relu"}),
    "swin-bare": ("SwinModel", SWIN | {"use_absolute_embeddings": True, "image_size": [32, 48]}),
    "swinv2": ("Swinv2ForImageClassification", SWIN | {"window_size": 8, "image_size": 16, "qkv_bias": False}),
    "swinv2-bare": ("Swinv2Model", SWIN | {"pretrained_window_sizes": [3, 2], "image_size": [32, 48]}),
    "clip": ("CLIPForImageClassification", PAIR),
    "clip-pair": ("CLIPModel", PAIR | {"projection_dim": 7}),
    "clip-projected": ("CLIPVisionModelWithProjection", VIT | {"projection_dim": 7, "hidden_act": "gelu"}),
    "clip-bare": ("CLIPVisionModel", VIT),
    "siglip": ("SiglipForImageClassification", PAIR),
    "siglip-pair": ("SiglipModel", PAIR),
    "siglip-bare": ("SiglipVisionModel", VIT | {"image_size": 18}),
    "siglip-headless": ("SiglipVisionModel", VIT | {"vision_use_head": False}),
}


def build(case, model_class=None, **changes):
    name, settings = CASES[case]
    model_class = getattr(transformers, model_class or name)
    config = model_class.config_class(**settings | {"id2label": dict(enumerate(LABELS))} | changes)
    return sharpen(model_class(config, **{"add_pooling_layer": False} if case == "vit-bare" else {}))


def small_sam():
    prompts = {"hidden_size": 8, "image_size": 20, "patch_size": 4, "mask_input_channels": 4}
    decoder = {"hidden_size": 8, "mlp_dim": 8, "num_attention_heads": 2, "iou_head_hidden_dim": 8}
    config = transformers.SamConfig(vision_config=SAM, prompt_encoder_config=prompts, mask_decoder_config=decoder)
    return sharpen(transformers.SamModel(config))


def input_size(model):
    config = getattr(model.config, "vision_config", model.config)
    return config.num_channels, *([config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size)


def save(model, folder, processor=None, **options):
    """The folder that a user's fine-tuning leaves behind."""
    _, height, width = input_size(model)
    model.save_pretrained(folder, **options)
    (processor or transformers.ViTImageProcessor(size={"height": height, "width": width})).save_pretrained(folder)
    return folder
