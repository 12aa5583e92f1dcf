"""What is compared with what."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from workloads import Workload

PLAIN_VIT, TIMM_BIAS, TIMM_SWIN = (
    "deit3_small_patch16_224",
    "vit_relpos_small_patch16_224",
    "swin_tiny_patch4_window7_224",
)
ROPE_VITS = ("vit_rope_axial_small", "vit_rope_mixed_small")
TIMM_ROPE_VITS = ("vit_small_patch16_rope_224", "vit_small_patch16_rope_mixed_224")
SWINS = ("swin_rope_axial_tiny", "swin_rope_mixed_tiny", "swin_relbias_tiny")
TIMM_SAM, TIMM_SWINV2, TIMM_DINOV2 = "samvit_base_patch16", "swinv2_tiny_window16_256", "vit_small_patch14_dinov2"
SAM, SWINV2, WINDOWED_DINOV2 = (
    "vit_relbias_sam_base",
    "swinv2_relbias_tiny.window16_256_ms_in1k",
    "vit_pyramid_dinov2_small",
)
VIT_S = {"embed_dim": 384, "num_heads": 6}
FAMILIES: list[tuple[Workload, tuple[str, ...]]] = [  # timm's nearest model, and ours
    (Workload(TIMM_ROPE_VITS[0]), ROPE_VITS[:1]),
    (Workload(TIMM_ROPE_VITS[1]), ROPE_VITS[1:]),
    (Workload("beit_base_patch16_224", arguments=VIT_S), ("vit_relbias_small",)),
    (Workload(TIMM_DINOV2), (WINDOWED_DINOV2,)),
    (Workload(TIMM_SWIN), SWINS),
    (Workload("swinv2_tiny_window8_256", 256), ("swinv2_relbias_tiny",)),
]
LARGE = [  # timm's, and ours
    (Workload(TIMM_DINOV2, 1554, 1), Workload(WINDOWED_DINOV2, 1554, 1)),
    (Workload(TIMM_DINOV2, 1036, 8), Workload(WINDOWED_DINOV2, 1036, 8, arguments={"window_size": 16})),
    (Workload(TIMM_DINOV2, 1036, 8), Workload(WINDOWED_DINOV2, 1036, 8, padded=True, arguments={"window_size": 16})),
    (Workload(TIMM_DINOV2, 1036, 8), Workload("vit_relbias_dinov2_small", 1036, 8)),
    (Workload("beit_base_patch16_224", 512, 8), Workload("vit_relbias_base", 512, 8)),
    (Workload(TIMM_SAM, 1024, 1), Workload(SAM, 1024, 1)),
]
COUNTED = [Workload(name, batch=128) for name in (PLAIN_VIT, TIMM_ROPE_VITS[1], *ROPE_VITS, TIMM_SWIN, *SWINS)]
COUNTED += [Workload(name, batch=128, rotation="triton") for name in (ROPE_VITS[1], SWINS[1])]
COUNTED += {repr(workload): workload for pair in LARGE for workload in pair}.values()
GROWTH_MODELS = (PLAIN_VIT, TIMM_ROPE_VITS[1], TIMM_BIAS, ROPE_VITS[1], "vit_relbias_small")
GROWTH_SIZES = (512, 768, 1024, 1620)
TIMM_BIAS_MAX_SIZE = 1024  # 1,620 px would take six times the memory


@dataclass(frozen=True)
class Case:
    quantity: str  # "time" or "memory"
    baseline: Workload
    others: tuple[Workload, ...]

    @property
    def title(self) -> str:
        w = self.baseline
        words = [self.quantity, describe_size(w), f"batch {w.batch}", "training" if w.train else "inference"]
        words += ["bf16"] * w.bf16 + ["compiled"] * w.compiled + ["no RoPE"] * (w.arguments.get("rope") == "none")
        words += ["ONNX"] * self.others[0].onnx
        return ", ".join(words) + f", over {w.model}"


def describe_size(workload: Workload) -> str:
    if workload.naflex:
        return "NaFlex"
    return f"{workload.size} px" if isinstance(workload.size, int) else " x ".join(map(str, workload.size)) + " voxels"


def compare(quantity: str, baseline: Workload, *models: str) -> Case:
    return Case(quantity, baseline, tuple(replace(baseline, model=model, arguments={}) for model in models))


def cpu_cases(has_bf16: bool) -> Iterator[Case]:
    """A CPU without native bf16 only emulates it, which says nothing of those that have it."""
    for bf16 in (False, True) if has_bf16 else (False,):
        for batch, train in product((1, 8), (False, True)):
            step: dict[str, Any] = {"batch": batch, "train": train, "bf16": bf16}
            yield compare("time", Workload(ROPE_VITS[0], arguments={"rope": "none"}, **step), *ROPE_VITS)
            for theirs, ours in FAMILIES:
                yield compare("time", replace(theirs, **step), *ours)
        yield from naflex_cases(bf16)
        yield from large_image_cases(bf16)
    yield compare("memory", Workload(PLAIN_VIT, 768, 1, train=True), *ROPE_VITS, *TIMM_ROPE_VITS)
    for quantity, size, train in (
        ("memory", 1024, False),
        ("time", 768, False),
        ("memory", 768, True),
        ("time", 768, True),
    ):
        yield compare(quantity, Workload(TIMM_BIAS, size, 1, train), "vit_relbias_small")
    for train in (False, True):
        yield compare("memory", Workload(ROPE_VITS[0], 1024, 1, train, compiled=True), "vit_relbias_small")
    yield from volume_cases()
    yield from onnx_cases()


def onnx_cases() -> Iterator[Case]:
    """Every graph has a free batch, height and width."""
    rivals = {TIMM_ROPE_VITS[0]: ROPE_VITS[:1], TIMM_ROPE_VITS[1]: ROPE_VITS[1:], TIMM_SWIN: SWINS[1:]}
    for (theirs, ours), batch in product(rivals.items(), (1, 8)):
        yield compare("time", Workload(theirs, batch=batch, onnx=True, arguments={"dynamic_img_size": True}), *ours)
    for size in (518, 784, 1036):
        eager = Workload(WINDOWED_DINOV2, size, 1)
        yield Case("memory", eager, (replace(eager, onnx=True),))


def naflex_cases(bf16: bool) -> Iterator[Case]:
    for model, rope in zip((*ROPE_VITS, "vit_relbias_small"), ("axial", "mixed", None), strict=True):
        unmasked = Workload(model, 256, train=True, bf16=bf16)
        ours = replace(unmasked, naflex=True)
        arguments = VIT_S | {"rope_type": rope, "pos_embed": "none", "reg_tokens": 1}
        theirs = replace(ours, model="naflexvit_base_patch16_gap", arguments=arguments)
        yield Case("time", unmasked, (ours, theirs) if rope else (ours,))


def volume_cases() -> Iterator[Case]:
    """A cube of 128 voxels, and ten times that."""
    vit, swin = {"patch_size": (16, 16, 16)}, {"patch_size": (4, 4, 4), "window_size": (4, 4, 4)}
    for model, arguments in ((ROPE_VITS[1], vit), ("vit_relbias_small", vit), (SWINS[1], swin), (SWINS[2], swin)):
        cube = Workload(model, (128, 128, 128), 1, arguments=arguments)
        yield Case("memory", cube, (replace(cube, size=(128, 320, 512)),))


def large_image_cases(bf16: bool) -> Iterator[Case]:
    for train, quantity in product((False, True), ("time", "memory")):
        yield compare(quantity, Workload(TIMM_SAM, 1024, 1, train, bf16), SAM)
    yield compare("time", Workload(TIMM_SWINV2, 256, bf16=bf16), SWINV2)
    yield compare("time", Workload(TIMM_DINOV2, 1554, 1, bf16=bf16), WINDOWED_DINOV2)
    one_window = Workload(WINDOWED_DINOV2, 518, 1, bf16=bf16)
    yield Case("time", one_window, (replace(one_window, size=1638),))  # ten times the pixels


def cuda_cases(backends: list[str]) -> Iterator[Case]:
    """Compiled models come last, since they take longest and the run stops at its time limit."""
    steps: list[dict[str, Any]] = [{"train": train, "bf16": True} for train in (False, True)]
    rivals = [(Workload(PLAIN_VIT), ROPE_VITS), *FAMILIES]
    for (theirs, ours), step in product(rivals, steps):
        case = compare("time", replace(theirs, batch=128, **step), *ours)
        variants = [replace(workload, rotation="triton") for workload in case.others if "rope" in workload.model]
        if theirs.model in (PLAIN_VIT, TIMM_SWIN):
            variants += [replace(case.others[-1], backend=backend) for backend in backends]
        yield replace(case, others=(*case.others, *variants))
    large = [(theirs, ours) for theirs, ours in LARGE if not ours.padded]
    large += [(Workload(TIMM_DINOV2, 3108, 1), Workload(WINDOWED_DINOV2, 3108, 1))]
    large += [(Workload(TIMM_BIAS, 768, 8), Workload("vit_relbias_small", 768, 8))]
    large += [(Workload(TIMM_SAM, 1024, 4), Workload(SAM, 1024, 4))]
    for (theirs, ours), step, quantity in product(large, steps, ("time", "memory")):
        yield Case(quantity, replace(theirs, **step), (replace(ours, **step),))
    for (theirs, ours), step in product([rivals[0], (Workload(TIMM_SWIN), SWINS[1:2])], steps):
        yield compare("time", replace(theirs, batch=128, compiled=True, **step), *ours)
