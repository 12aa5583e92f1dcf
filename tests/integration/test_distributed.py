import os

import pytest
from support import ROOT, TINY, TORCHRUN, run


@pytest.mark.ci
def test_ddp_and_fsdp2_give_one_processs_gradients_and_the_bf16_recipe_keeps_exact_angles():
    worker = ROOT / "tests/integration/distributed_worker.py"
    printed = run(*TORCHRUN, worker, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")})
    assert printed.count("equal:") == 2 * len(TINY)
    assert printed.count("exact:") == 2
