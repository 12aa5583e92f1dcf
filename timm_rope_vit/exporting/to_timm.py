"""Save a model as one of timm's own, which loads without this package.

Nothing here knows timm's keys. `describe` reads a timm model in our terms, so it says whether a candidate fits, and,
given a candidate whose weights are numbered, where each of our weights belongs.
"""

import copy
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from timm.models import Beit, Eva, SwinTransformer, SwinTransformerV2, VisionTransformer, VisionTransformerRelPos

from ..formats.format import Args, State
from ..formats.tensors import divides
from ..hub.folder import SIGNATURE, model_arguments, probe, save_with_timm
from ..hub.inputs import max_seq_len_of
from ..hub.usage import TaskCard, Usage, timm_usage
from ..importing.describe import describe
from ..importing.description import Description
from ..importing.timm_parts import carried_cfg
from ..importing.verify import excess_error, other_size
from ..layers.coordinates import CoordinateEncoding
from ..layers.saved_sizes import saved_size
from ..models.backbone import Backbone
from ..models.features import Features
from ..models.segmenter import Segmenter
from ..models.timm_api import TimmModel, create_model
from ..ops.resample import resample_table

_POOLS = ("", "token", "avg", "avgmax", "max", "map")
# A class, the poolings that it has, and a name for it. A config cannot set a norm's eps, so some have a second name.
_VITS = (
    (VisionTransformer, _POOLS, "vit_{}_patch16_224"),
    (VisionTransformer, _POOLS, "vit_{}_patch16_clip_224"),
    (Eva, _POOLS, "vit_{}_patch16_rope_224"),
    (Eva, _POOLS, "vit_{}_patch16_dinov3_qkvb"),
    (Beit, _POOLS[:3], "beit_{}_patch16_224"),
    (VisionTransformerRelPos, _POOLS[:3], "vit_relpos_{}_patch16_224"),
)
_SWINS = (
    (SwinTransformer, None, "swin_{}_patch4_window7_224"),
    (SwinTransformerV2, None, "swinv2_{}_window8_256"),
)
# The arguments that each takes as a class only, which a config cannot hold.
_CLASSES_ONLY: dict[type, set[str]] = {Eva: {"norm_layer"}, Beit: {"norm_layer"}}
_CLASSES_ONLY[VisionTransformerRelPos] = {"norm_layer", "act_layer"}
# If one of these differs, a copy has other weights or is another function at every size.
_STRUCTURE = (
    *("rope", "rel_bias", "abs_pos", "global_pool", "class_token", "reg_tokens", "neck_chans", "pre_norm", "qkv_bias"),
    *("qk_norm", "cosine_attn", "post_norm", "proj_bias", "scale_attn_norm", "scale_mlp_norm", "swiglu_mlp"),
    *("final_norm", "fc_norm", "init_values", "norm_layer", "act_layer", "stage_norms"),
)
_DETAILS = ("norm_eps", "window_size", "pool_include_prefix", "rel_bias_mode", "coords")  # the outputs decide


class _Candidate(NamedTuple):
    name: str
    arguments: Args
    structure: list[str]  # the options in which it differs from the model
    details: list[str]
    caveat: str | None

    def distance(self) -> tuple[int, ...]:
        """One that has the model's encodings explains a refusal best."""
        return len({"rope", "rel_bias"} & set(self.structure)), len(self.structure), len(self.details)


def save_for_timm(model: Backbone, task: TaskCard, folder: Path, rates: dict[str, float]) -> Usage:
    """Where timm's rule for other sizes is not the model's, the copy takes the trained size only."""
    if isinstance(model, Features) or model.patch_embed.num_axes == 3:
        raise _refusal("features_only" if isinstance(model, Features) else "a third axis", has_onnx=False)
    if isinstance(model, Segmenter):
        raise ValueError("No model of stock timm has a head that labels pixels. Use the default format, or onnx.")
    size, stem = model.pretrained_cfg["input_size"], model.patch_embed
    has_partial_patches = not divides(stem.patch_size, size[1:])
    any_size = _timm_resizes_alike(model) and (stem.pad or not has_partial_patches)
    patch = " x ".join(map(str, stem.patch_size))
    if has_partial_patches and stem.pad and not any_size:
        raise ValueError(
            f"Stock timm holds this model at one size only, which must be whole patches of {patch} px, and "
            f"{size[1]} x {size[2]} is not. Give it such an input size, or use the default format, or onnx."
        )
    if (max_seq_len := max_seq_len_of(model)) and not any_size:  # NaFlex needs every size
        raise _refusal(f"max_seq_len={max_seq_len}")
    stock, arguments, details = _stock_copy(model if any_size else _stored_at_its_input_size(model), any_size, rates)
    loaded = save_with_timm(stock, folder, arguments, **SIGNATURE)

    checked = [size, other_size(model)] if any_size else [size]
    if any(excess_error(probe(model, shape), probe(loaded, shape)) for shape in checked):
        raise _refusal(" or ".join(details) or "its hooks or patches")
    sides = " and ".join(f"{height} x {width}" for _, height, width in checked)
    if not any_size:
        sizes = f"It equals the source at {sides} px. Resize images to that: it takes no other size."
    elif stem.pad:
        sizes = f"It equals the source at any size, as checked at {sides} px."
    else:  # we drop the last, partial patches, and timm refuses them
        sizes = (
            f"It equals the source at any multiple of {patch} px, as checked at {sides} px, and takes no other size."
        )
    return timm_usage(model, task, folder.name, sizes)


def _timm_resizes_alike(model: Backbone) -> bool:
    """Whether timm's `dynamic_img_size` has the model's own rule for every other size."""
    args = model_arguments(model)
    if args["rel_bias"] != "none" or any(info.window is not None for info in model.describe_blocks()):
        return False
    if args["abs_pos"] and (args.get("coords") == "index" or not args["pos_embed_antialias"]):
        return False
    return args["rope"] != "mixed" or args.get("coords", args["rope_coords"]) == "index"


def _stored_at_its_input_size(model: Backbone) -> Backbone:
    resized = copy.deepcopy(model)
    resized.set_input_size(model.pretrained_cfg["input_size"][1:])
    return resized


def _stock_copy(model: Backbone, any_size: bool, rates: dict[str, float]) -> tuple[TimmModel, Args, list[str]]:
    """timm's nearest model with these weights, its arguments, and the options in which it may still differ."""
    ours = describe(model)
    nearest = min(_candidates(model, ours, _timm_arguments(model, any_size) | rates), key=_Candidate.distance)
    if nearest.structure:
        raise _refusal(" and ".join(f"{key}={ours.args.get(key)!r}" for key in nearest.structure))
    if nearest.caveat:
        raise _refusal(f"img_size={model.patch_embed.img_size}, whose maps are no multiple of the window,")
    biases = [bias for key, bias in ours.state.items() if key.endswith(".qkv.bias")]
    if ours.args["cosine_attn"] and any(bias.chunk(3)[1].any() for bias in biases):
        raise _refusal("cosine_attn=True and a bias on k")

    stock = create_model(nearest.name, **nearest.arguments)
    _fill(stock, _at_index_coords(model, ours.state))
    own = {key: stock.pretrained_cfg[key] for key in ("architecture", "first_conv", "classifier")}
    stock.pretrained_cfg = carried_cfg(model) | own | {"num_classes": model.num_classes}
    return stock, nearest.arguments, [f"{key}={ours.args[key]!r}" for key in nearest.details if key in ours.args]


def _candidates(model: Backbone, ours: Description, in_timms_terms: Args) -> Iterator[_Candidate]:
    wanted = _options(ours)
    for cls, pools, pattern in _SWINS if ours.backbone == "swin" else _VITS:
        accepted = inspect.signature(cls).parameters.keys() - _CLASSES_ONLY.get(cls, set())
        if in_timms_terms.get("dynamic_img_size") and "dynamic_img_size" not in accepted:
            continue
        name, arguments = _name(pattern, model), {key: in_timms_terms[key] for key in in_timms_terms if key in accepted}
        arguments = {key: value for key, value in arguments.items() if value is not None}  # as `create_model` does
        if pools and arguments["global_pool"] not in pools:
            arguments["global_pool"] = ""
        theirs = describe(timm.create_model(name, device="meta", **arguments))
        offered = _options(theirs)
        structure, details = ([key for key in keys if offered[key] != wanted[key]] for keys in (_STRUCTURE, _DETAILS))
        yield _Candidate(name, arguments, structure, details, theirs.caveat)


def _options(model: Description) -> Args:
    """The arguments that decide a fit, with one spelling for each meaning."""
    args = dict.fromkeys(_STRUCTURE + _DETAILS) | {"final_norm": True, "proj_bias": True, "norm_layer": "layernorm"}
    args |= model.args | {"fc_norm": "fc_norm.weight" in model.state}
    if args["swiglu_mlp"] and args["global_pool"] != "map":
        args["act_layer"] = None
    if args["rel_bias"] != "mlp" or model.backbone == "swin":
        args["rel_bias_mode"] = None
    if model.backbone == "swin":
        args["window_size"] = None
    else:
        args["init_values"] = None  # a layer scale of one changes nothing
    return {key: value or None for key, value in args.items()}


def _timm_arguments(model: Backbone, any_size: bool) -> Args:
    """The model's arguments under every name that one of timm's classes has for them."""
    args, stem = model_arguments(model), model.patch_embed
    args |= {"img_size": stem.img_size, "patch_size": stem.patch_size, "init_values": args.get("init_values") or None}
    if any_size:  # timm counts only whole patches when it sizes its embedding
        args["img_size"] = tuple(count * side for count, side in zip(stem.grid_size, stem.patch_size, strict=True))
    if args["norm_layer"] == "layernorm" or model.family == "swin":
        del args["norm_layer"]  # so that a name keeps its own eps
    if model.family == "swin":
        counted_in = args.get("pretrained_window_sizes") or [0] * len(model.stage_windows())
        counted_in = [given or window for given, window in zip(counted_in, model.stage_windows(), strict=False)]
        return args | {
            "window_size": model.stage_windows(),
            "pretrained_window_sizes": counted_in,
        }
    has_rope, has_fc_norm = args["rope"] != "none", "fc_norm.weight" in model.state_dict()
    rope_type = "mixed" if args["rope"] == "mixed" else "dinov3" if args["rope_coords"] == "centered" else "cat"
    train_grid = _rescaled_to(model) if args["rope"] == "axial" else None
    return args | {
        "dynamic_img_size": any_size,
        "no_embed_class": True,
        "pos_embed": "learn" if args["abs_pos"] else "none",
        "use_abs_pos_emb": args["abs_pos"],
        "num_reg_tokens": args["reg_tokens"],
        "fc_norm": has_fc_norm,
        "use_fc_norm": has_fc_norm,
        "use_post_transformer_norm": args["final_norm"] and not has_fc_norm,
        "use_pre_transformer_norm": args["pre_norm"],
        "scale_mlp": args["scale_mlp_norm"],
        "scale_attn_inner": args["scale_attn_norm"],
        "use_rot_pos_emb": has_rope,
        "attn_type": "rope",  # EVA's own attention has no bias on k
        "rope_type": rope_type,
        "rope_temperature": args["rope_theta"],
        "rope_grid_indexing": "xy" if args["rope_axes"] == "xy" else "ij",
        "rope_rotate_half": False,
        "ref_feat_shape": train_grid,
        "use_rel_pos_bias": args["rel_bias"] == "table",
        "rel_pos_type": f"mlp_{args['rel_bias_mode']}" if args["rel_bias"] == "mlp" else "bias",
        "rel_pos_dim": args["rel_bias_dim"],
    }


def _rescaled_to(model: Backbone) -> tuple[int, ...] | None:
    """The training grid of a RoPE whose coordinates are rescaled to it."""
    rope = model.describe_blocks()[0].block.attn.rope
    if isinstance(rope, CoordinateEncoding) and rope.coords == "rescaled" and rope.train_grid is not None:
        return saved_size(rope.train_grid)
    return None


def _name(pattern: str, model: Backbone) -> str:
    """Every argument is passed explicitly, so the name is only a label."""
    name = pattern.format(model.pretrained_cfg["architecture"].rpartition("_")[2])
    return name if timm.is_model(name) else pattern.format("base")


def _at_index_coords(model: Backbone, state: State) -> State:
    """timm's mixed RoPE cannot rescale its coordinates. At one size, the frequencies can do that for it."""
    args = model_arguments(model)
    if args["rope"] != "mixed" or _rescaled_to(model) is None:
        return state
    grid = torch.tensor(model.patch_embed.grid_size)
    steps = {key: state[key.replace("freqs", "train_grid")] / grid for key in state if key.endswith(".freqs")}
    return state | {key: state[key] * step.flip(0)[:, None, None] for key, step in steps.items()}


@torch.no_grad()
def _fill(stock: TimmModel, state: State) -> None:
    """Give timm's model the weights that `describe` reads back as `state`. What it makes up gets the number zero."""
    parameters = list(stock.double().parameters())
    count = sum(parameter.numel() for parameter in parameters)
    torch.nn.utils.vector_to_parameters(torch.arange(1, count + 1, dtype=torch.float64), parameters)
    if type(stock) is Beit and stock.pos_embed is not None:
        stock.pos_embed[:, 0] = 0  # it would be added to the class token
    values = torch.zeros(1 + count)
    for key, numbers in describe(stock).state.items():
        if numbers.dtype == torch.float64:  # sizes and fixed frequencies are not
            own = state[key] if key in state else torch.ones(numbers.shape)  # a layer scale that we lack
            if own.shape != numbers.shape:  # timm's Swin shrinks its window to a small map
                own = resample_table(own, [(side + 1) // 2 for side in numbers.shape[1:]], keeps_scale=True)
            values[numbers.long()] = own
    for parameter, own in zip(parameters, values[1:].split([p.numel() for p in parameters]), strict=True):
        parameter.copy_(own.view_as(parameter))
    stock.float()


def _refusal(option: str, has_onnx: bool = True) -> ValueError:
    formats = "the default format, or onnx" if has_onnx else "the default format"
    return ValueError(f"No model of stock timm can hold {option} with this model's other options. Use {formats}.")
