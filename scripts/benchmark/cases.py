"""What is compared with what."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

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
        words = [self.quantity, f"{w.size} px", f"batch {w.batch}", "training" if w.train else "inference"]
        return ", ".join(words + ["bf16"] * w.bf16 + ["compiled"] * w.compiled) + f", over {w.model}"


def compare(quantity: str, baseline: Workload, *models: str) -> Case:
    return Case(quantity, baseline, tuple(replace(baseline, model=model) for model in models))


def cpu_cases() -> Iterator[Case]:
    for bf16, batch in product((False, True), (8, 64)):
        yield compare("time", Workload("timm's rotation", batch=batch, bf16=bf16), "our rotation")
    for bf16, batch, train in product((False, True), (1, 8), (False, True)):
        rivals = () if bf16 else TIMM_ROPE_VITS
        yield compare("time", Workload(PLAIN_VIT, batch=batch, train=train, bf16=bf16), *ROPE_VITS, *rivals)
    yield compare("memory", Workload(PLAIN_VIT, 768, 1, train=True), *ROPE_VITS, *TIMM_ROPE_VITS)
    for quantity, size, train in (
        ("memory", 1024, False),
        ("time", 768, False),
        ("memory", 768, True),
        ("time", 768, True),
    ):
        yield compare(quantity, Workload(TIMM_BIAS, size, 1, train), "vit_relbias_small")
    for bf16, train in product((False, True), repeat=2):
        yield compare("time", Workload(TIMM_SWIN, batch=1 if bf16 and train else 8, train=train, bf16=bf16), *SWINS)
    for bf16 in (False, True):
        yield from large_image_cases(bf16)


def large_image_cases(bf16: bool) -> Iterator[Case]:
    for train, quantity in product((False, True), ("time", "memory")):
        yield compare(quantity, Workload(TIMM_SAM, 1024, 1, train, bf16), SAM)
    yield compare("time", Workload(TIMM_SWINV2, 256, bf16=bf16), SWINV2)
    yield compare("time", Workload(TIMM_DINOV2, 1554, 1, bf16=bf16), WINDOWED_DINOV2)
    one_window = Workload(WINDOWED_DINOV2, 518, 1, bf16=bf16)
    yield Case("time", one_window, (replace(one_window, size=1638),))  # ten times the pixels


def cuda_cases(backends: list[str]) -> Iterator[Case]:
    """Most telling first, since the run stops at its time limit."""
    rivals = {PLAIN_VIT: ROPE_VITS, "deit3_base_patch16_224": ("vit_rope_axial_base", "vit_rope_mixed_base")}
    rivals[TIMM_SWIN] = SWINS
    for compiled, (baseline, models), train in product((False, True), rivals.items(), (False, True)):
        case = compare("time", Workload(baseline, batch=128, train=train, bf16=True, compiled=compiled), *models)
        if compiled and baseline == TIMM_SWIN:
            case = replace(case, others=case.others[1:2])  # each Swin compiles eight different blocks
        elif not compiled:
            variants = [replace(w, rotation="triton") for w in case.others if "rope" in w.model]
            variants += [replace(case.others[-1], backend=backend) for backend in backends]
            case = replace(case, others=(*case.others, *variants))
        yield case
        if not compiled and baseline == TIMM_SWIN:
            for quantity in ("time", "memory"):
                yield compare(quantity, Workload(TIMM_BIAS, 768, 8, train, bf16=True), "vit_relbias_small")
    yield from large_image_cases(bf16=True)
