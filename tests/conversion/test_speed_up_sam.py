"""`speed_up_sam` against transformers' own SAM, on small random models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import gradients, python
from torch.testing import assert_close
from transformers_models import small_sam

from timm_rope_vit import convert, speed_up_sam


def prompts(side, mask_side):
    points, boxes = side * torch.rand(2, 3, 2, 2), side * torch.rand(2, 3, 4)
    return [{"input_points": points}, {"input_boxes": boxes, "input_masks": torch.randn(2, 1, *mask_side)}]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_outputs_hidden_states_and_gradients_are_the_stock_ones(checkpointing):
    theirs = small_sam().train()
    ours = speed_up_sam(speed_up_sam(copy.deepcopy(theirs)))
    if checkpointing:
        ours.gradient_checkpointing_enable()
    for prompt in prompts(20, (20, 20)):
        inputs = prompt | {"pixel_values": torch.randn(2, 3, 20, 20), "output_hidden_states": True}
        actual, expected = ours(**inputs), theirs(**inputs)
        assert_close(dict(actual), dict(expected), rtol=0, atol=1e-4)
        grads = [
            gradients(y.pred_masks, m.vision_encoder.parameters()) for y, m in ((actual, ours), (expected, theirs))
        ]
        assert_close(*grads, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("cast", [False, True])
def test_bf16_stays_near_float32(device, cast):
    sam, x = speed_up_sam(small_sam()).to(device), torch.randn(2, 3, 13, 24, device=device)
    points = 12 * torch.rand(2, 3, 1, 2, device=device)
    expected = sam(x, points).pred_masks
    with torch.autocast(device, torch.bfloat16, enabled=not cast):
        masks = (sam.bfloat16()(x.bfloat16(), points) if cast else sam(x, points)).pred_masks
    assert torch.cosine_similarity(masks.float().flatten(), expected.flatten(), dim=0) > 0.98


def test_checkpointing_runs_each_layer_again():
    sam, calls = speed_up_sam(small_sam()).train(), []
    sam.gradient_checkpointing_enable()
    sam.vision_encoder.layers[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))
    sam(torch.randn(2, 3, 20, 20), **prompts(20, (20, 20))[0]).pred_masks.sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("side", [12, 32])
def test_another_size_equals_a_stock_model_that_was_resized_by_hand(side):
    ours = small_sam()
    config, state, grid = copy.deepcopy(ours.config), ours.state_dict(), side // 4
    config.vision_config.image_size = config.prompt_encoder_config.image_size = side
    config.prompt_encoder_config.image_embedding_size = grid
    embedding = state["vision_encoder.pos_embed"].permute(0, 3, 1, 2)
    state["vision_encoder.pos_embed"] = F.interpolate(embedding, grid, mode="bicubic", antialias=True).movedim(1, -1)
    for key in ("vision_encoder.layers.1.attn.rel_pos_h", "vision_encoder.layers.1.attn.rel_pos_w"):
        state[key] = F.interpolate(state[key].t()[None], 2 * grid - 1, mode="linear")[0].t()
    theirs = transformers.SamModel(config).eval()
    theirs.load_state_dict(state)
    speed_up_sam(ours)
    for prompt in prompts(side, (side, side)):
        x = torch.randn(2, 3, side, side)
        assert_close(dict(ours(x, **prompt)), dict(theirs(x, **prompt)), rtol=0, atol=1e-4)
        from_embeddings = ours(image_embeddings=ours.get_image_embeddings(x), **prompt)
        assert_close(from_embeddings.pred_masks, theirs(x, **prompt).pred_masks, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:No preprocessor_config.json", "ignore:Only a backbone")
@pytest.mark.parametrize(("size", "grid"), [((11, 20), (3, 5)), ((20, 8), (5, 2))])
def test_without_padding_every_position_is_cropped(size, grid):
    theirs, x, (rows, columns) = small_sam(), torch.randn(2, 3, *size), grid
    ours = speed_up_sam(copy.deepcopy(theirs))
    embedding = convert(theirs, coords="index").forward_features(x)
    position = theirs.get_image_wide_positional_embeddings()[..., :rows, :columns].repeat(2, 1, 1, 1)
    for prompt in prompts(8, (20, 20)):
        labels = torch.ones(2, 3, 2) if "input_points" in prompt else None
        sparse, dense = theirs.get_prompt_embeddings(input_labels=labels, **prompt)
        masks, scores = theirs.mask_decoder(embedding, position, sparse, dense[..., :rows, :columns], True)
        outputs = ours(x, **prompt)
        assert outputs.pred_masks.shape[-2:] == (20, 20)
        assert_close(outputs.pred_masks[..., : 4 * rows, : 4 * columns], masks, rtol=0, atol=1e-4)
        assert_close(outputs.iou_scores, scores, rtol=0, atol=1e-4)


def test_a_tuned_model_saves_as_a_stock_one_and_survives_copies(tmp_path):
    sam, x, prompt = small_sam(), torch.randn(2, 3, 20, 20), prompts(20, (20, 20))[0]
    optimizer, keys = torch.optim.SGD(sam.parameters(), 1e-4), list(sam.state_dict())
    before = speed_up_sam(sam)(x, **prompt).pred_masks
    before.sum().backward()
    optimizer.step()
    sam.save_pretrained(tmp_path)
    stock = transformers.AutoModel.from_pretrained(tmp_path)
    assert list(sam.state_dict()) == keys and stock.config.architectures == ["SamModel"]
    assert_close(stock(x, **prompt).pred_masks, sam(x, **prompt).pred_masks, rtol=0, atol=1e-4)
    assert not torch.allclose(before, sam(x, **prompt).pred_masks, atol=1e-3)
    assert torch.equal(copy.deepcopy(sam)(x[..., :9], **prompt).pred_masks, sam(x[..., :9], **prompt).pred_masks)


def test_what_cannot_be_right_is_refused():
    with pytest.raises(ValueError, match="SamModel, unwrapped, not a Linear"):
        speed_up_sam(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="no multiple of 4"):
        speed_up_sam(small_sam())(torch.randn(1, 3, 8, 18))
    patched = small_sam()
    patched.vision_encoder.layers[1].forward = print
    with pytest.raises(ValueError, match="patched or wrapped"):
        speed_up_sam(patched)
    assert type(patched) is transformers.SamModel


@pytest.mark.ci
def test_importing_the_package_does_not_import_transformers():
    assert python("import sys, timm_rope_vit; print('transformers' in sys.modules)").strip() == "False"
