"""The commands that `prepare` prints. tests/integration runs them."""

import shlex

import pytest
import timm
from support import photos, small
from timm.models._hub import save_for_hf
from transformers_models import build, save

from timm_rope_vit import export


@pytest.fixture
def printed(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", "plain")

    def run(*flags):
        code, out, err = cli("prepare", "photos", "my data", *flags)
        return (
            err if code else [shlex.split(line)[1:] for line in out.splitlines() if line.startswith("  timm-rope-vit")]
        )

    return run


@pytest.mark.parametrize(
    ("source", "config", "model"),
    [
        ("swin_relbias_tiny.ms_hf_in1k", "swin", "swin_relbias_tiny.ms_hf_in1k"),
        ("vit_small_patch16_224.augreg_in21k_ft_in1k", "vit", None),
        ("ours", "vit", "local-dir:ours"),
        ("timms", "vit", None),
        ("transformers", "swin", None),
    ],
)
def test_any_source_gets_what_it_needs(printed, tmp_path, source, config, model):
    export(small("vit_relbias_tiny"), "ours")
    save_for_hf(timm.create_model("test_vit"), "timms", safe_serialization=True)
    save(build("swin"), tmp_path / "transformers")
    *conversion, train, finish = printed("--model", source)
    flags = dict(zip(train[2::2], train[3::2], strict=True))
    assert conversion == ([] if model else [["convert", source, "my data-base"]])
    assert flags["--model"] == (model or "local-dir:my data-base")
    assert flags["-c"].endswith(f"finetune_{config}.yaml")
    assert finish == ["export", f"output/train/{flags['--experiment']}", "my data-model"]


def test_an_earlier_run_is_not_written_into(printed, tmp_path):
    (tmp_path / "output/train/my data").mkdir(parents=True)
    assert printed()[-1] == ["export", "output/train/my data-2", "my data-2-model"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("vit_relbias_tiny", "no pretrained"), ("resnet18", "Cannot convert"), ("nope", "not a folder")],
)
def test_a_bad_model_is_refused_before_any_work(printed, tmp_path, source, message):
    assert message in printed("--model", source)
    assert not (tmp_path / "my data").exists()
