"""timm's own model tests, from its source distribution, run on our names."""

import importlib.util
import os
import re
from pathlib import Path

import pytest
import timm
from support import among

NAMES = timm.list_models(module="entrypoints")
IN_CI = ["swin_rope_mixed_tiny", "vit_pyramid_dinov2_small"]
CHECKS = [
    "test_model_forward",
    "test_model_backward",
    "test_model_default_cfgs",
    "test_model_forward_torchscript",
    "test_model_forward_features",
    "test_model_forward_intermediates_features",
    "test_model_forward_intermediates",
    "test_model_forward_fx",
    "test_model_backward_fx",
    "test_model_forward_fx_torchscript",
    "test_prune_intermediate_layers_contract",
    "test_prune_intermediate_layers_params_used",
]


@pytest.fixture(scope="module")
def suite(pytestconfig):
    if "TIMM_SDIST" not in os.environ:
        pytest.skip("set TIMM_SDIST to timm's unpacked source distribution; scripts/test.sh does")
    file = Path(os.environ["TIMM_SDIST"], "tests/test_models.py")
    for marker in set(re.findall(r"pytest\.mark\.(\w+)", file.read_text())):
        pytestconfig.addinivalue_line("markers", marker)
    spec = importlib.util.spec_from_file_location("timm_tests", file)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GITHUB_ACTIONS", raising=False)  # it would hide a test
        patch.setattr("torch._C._jit_set_profiling_mode", lambda enabled: None)  # process-wide
        spec.loader.exec_module(module)
    return module


def test_all_names_are_covered():
    assert len(NAMES) == len(timm.list_models(module="entrypoints", name_matches_cfg=True)) == 44


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", among(NAMES, quick=["vit_rope_axial_tiny"], ci=IN_CI))
def test_passes(suite, name, check):
    if check == "test_model_default_cfgs":
        for tagged in timm.list_models([name, f"{name}.*"], include_tags=True):
            getattr(suite, check + "_non_std" * name.startswith("vit"))(tagged, 1, "meta")
    elif "prune" in check:
        getattr(suite, check)(name)
    else:
        getattr(suite, check)(name, 2 if "backward" in check else 1)
