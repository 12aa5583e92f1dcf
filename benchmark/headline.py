"""A GPU's first figures, in a few minutes: its outputs beside the formula's, and our headline times beside timm's.

It needs only what loading a model needs.
"""

import argparse
import copy
import statistics
from dataclasses import replace

import timm
import torch
from cases import LARGE, SWINS, TIMM_ROPE_VITS, TIMM_SWIN
from measure import interleaved
from workloads import Workload

from timm_rope_vit import set_attention_backend

TOLERANCES = {"float32": 0.01, "bf16": 0.1}  # of the outputs' spread; a GPU's convolutions keep only ten bits
SHALLOW = {
    "vit_rope_axial_small": {"depth": 2, "init_values": 0},
    "vit_relbias_dinov2_small": {"depth": 2, "init_values": 0},
    "swin_rope_mixed_tiny": {"depths": [2], "num_heads": [3]},
}
RIVALS = [
    (Workload(TIMM_ROPE_VITS[0], batch=128), Workload("vit_rope_axial_small", batch=128)),
    (Workload(TIMM_SWIN, batch=128), Workload(SWINS[1], batch=128)),
    LARGE[0],
    LARGE[3],
]


@torch.no_grad()
def has_parity(name: str, device: str) -> bool:
    model, images = timm.create_model(name, **SHALLOW[name]).eval(), torch.randn(1, 3, 252, 280)
    for key, parameter in model.named_parameters():  # or a wrong position would not show
        parameter.mul_(50 if key.endswith("table") else 3 if key.endswith("qkv.weight") else 1)
    set_attention_backend("math")
    expected = copy.deepcopy(model).double().forward_features(images.double())
    set_attention_backend("auto")
    errors = {}
    for precision in TOLERANCES:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            actual = model.to(device).forward_features(images.to(device)).cpu()
        errors[precision] = float((actual - expected).std() / expected.std())
    print(f"{name} differs from the formula by", ", ".join(f"{own:.1e} in {key}" for key, own in errors.items()))
    return all(errors[precision] <= most for precision, most in TOLERANCES.items())


def print_times(device: str) -> None:
    for train in (False, True):
        for pair in RIVALS:
            theirs, ours = (replace(own, train=train, bf16=True) for own in pair)
            baseline, own = map(statistics.median, interleaved((theirs, ours), device, 3))
            work = f"{ours.size} px, batch {ours.batch}, bf16, {'training' if train else 'inference'}"
            print(
                f"{ours.model}, {work}: {own / baseline:.2f} of {theirs.model}'s {1000 * baseline:.1f} ms", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("--parity-only", action="store_true")
    args = parser.parse_args()
    parities = [has_parity(name, args.device) for name in SHALLOW]
    if not args.parity_only:
        print_times(args.device)
    raise SystemExit(0 if all(parities) else "An output differs from the formula's.")
