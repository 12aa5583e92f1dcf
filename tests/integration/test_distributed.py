import os

from support import ROOT, TINY, TORCHRUN, run


def test_ddp_and_fsdp2_give_one_processs_gradients():
    worker = ROOT / "tests/integration/distributed_worker.py"
    printed = run(*TORCHRUN, worker, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")})
    assert printed.count("equal:") == 2 * len(TINY)
