"""`speed_up_sam` against transformers' own SAM, on small random models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import gradients, python, sharpen
from torch.testing import assert_close
from transformers_models import small_sam

from timm_rope_vit import sam_processor, speed_up_sam


def prompts(side, mask_side):
    points, boxes = side * torch.rand(2, 3, 2, 2), side * torch.rand(2, 3, 4)
    return [{"input_points": points}, {"input_boxes": boxes, "input_masks": torch.randn(2, 1, *mask_side)}]


def config_at(side):
    config = small_sam().config
    config.vision_config.image_size = config.prompt_encoder_config.image_size = side
    config.prompt_encoder_config.image_embedding_size = side // 4
    return config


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
    sam, x = speed_up_sam(small_sam()).to(device), torch.randn(2, 3, 7, 24, device=device)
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
    state, grid = ours.state_dict(), side // 4
    embedding = state["vision_encoder.pos_embed"].permute(0, 3, 1, 2)
    state["vision_encoder.pos_embed"] = F.interpolate(embedding, grid, mode="bicubic", antialias=True).movedim(1, -1)
    for key in ("vision_encoder.layers.1.attn.rel_pos_h", "vision_encoder.layers.1.attn.rel_pos_w"):
        state[key] = F.interpolate(state[key].t()[None], 2 * grid - 1, mode="linear")[0].t()
    theirs = transformers.SamModel(config_at(side)).eval()
    theirs.load_state_dict(state)
    speed_up_sam(ours)
    for prompt in prompts(side, (side, side)):
        x = torch.randn(2, 3, side, side)
        assert_close(dict(ours(x, **prompt)), dict(theirs(x, **prompt)), rtol=0, atol=1e-4)
        from_embeddings = ours(image_embeddings=ours.get_image_embeddings(x), **prompt)
        assert_close(from_embeddings.pred_masks, theirs(x, **prompt).pred_masks, rtol=0, atol=1e-4)


def with_a_margin(stock, grid):
    """Before each layer and the neck, overwrite what lies past two patches of padding with the second of them."""
    side = stock.config.prompt_encoder_config.image_embedding_size
    rows, columns = (torch.arange(side).clamp(max=photo + 1) for photo in grid)
    for module in (*stock.vision_encoder.layers, stock.vision_encoder.neck):
        module.register_forward_pre_hook(lambda _, args: args[0][:, rows][:, :, columns])
    return stock


@pytest.mark.parametrize("use_rel_pos", [True, False])
@pytest.mark.parametrize(("size", "grid"), [((7, 32), (2, 8)), ((32, 12), (8, 3)), ((20, 32), (5, 8))])
def test_without_padding_it_is_stock_sam_whose_far_padding_repeats_the_margin(size, grid, use_rel_pos):
    config = config_at(32)
    config.vision_config.use_rel_pos = use_rel_pos
    config._attn_implementation = "sdpa"  # the eager one takes its softmax in float32
    theirs, x = sharpen(transformers.SamModel(config)).double(), torch.randn(2, 3, *size).double()
    ours = speed_up_sam(copy.deepcopy(theirs))
    with_a_margin(theirs, grid)
    for prompt in prompts(8, (32, 32)):
        prompt = {name: value.double() for name, value in prompt.items()}
        actual, expected = ours(x, **prompt), theirs(F.pad(x, (0, 32 - size[1], 0, 32 - size[0])), **prompt)
        assert_close(dict(actual), dict(expected), rtol=0, atol=1e-4)
        grads = [
            gradients(y.pred_masks, m.vision_encoder.parameters()) for y, m in ((actual, ours), (expected, theirs))
        ]
        assert_close(*grads, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("side", [12, 20, 32])
def test_the_decoder_called_by_hand_gives_the_masks_of_the_whole_model(side):
    sam, x = speed_up_sam(small_sam()), torch.randn(2, 3, 7, side)
    image, position = sam.get_image_embeddings(x), sam.get_image_wide_positional_embeddings()
    for prompt in prompts(7, (side, side)):
        prompt = {"input_points": None, "input_boxes": None, "input_masks": None} | prompt
        prompt["input_labels"] = torch.ones(2, 3, 2)
        expected = sam(x, **prompt).pred_masks
        for sparse, dense in (sam.get_prompt_embeddings(**prompt), sam.prompt_encoder(**prompt)):
            arguments = image, position.expand(2, -1, -1, -1), sparse
            assert_close(sam.mask_decoder(*arguments, dense, True)[0], expected)
            assert_close(
                sam.mask_decoder(*arguments, dense_prompt_embeddings=dense, multimask_output=True)[0], expected
            )


def test_prompts_that_were_sliced_at_another_size_are_right_or_refused():
    sam, x, boxes = speed_up_sam(small_sam()), torch.randn(1, 3, 7, 12), 7 * torch.rand(1, 3, 4)

    def first_mask(**size):
        sparse, dense = sam.get_prompt_embeddings(input_boxes=boxes, **size)
        position = sam.get_image_wide_positional_embeddings()
        return sam.mask_decoder(sam.get_image_embeddings(x), position, sparse[:, :1], dense, True)[0]

    assert_close(first_mask(size=12), sam(x, input_boxes=boxes[:, :1]).pred_masks)
    with pytest.raises(ValueError, match="Pass size=12 to get_prompt_embeddings"):
        first_mask()


def test_a_mask_of_another_size_does_not_move_the_points():
    sam, x, points = speed_up_sam(small_sam()), torch.randn(1, 3, 7, 12), 7 * torch.rand(1, 1, 1, 2)
    expected = sam(x, points, input_masks=torch.ones(1, 1, 12, 12)).pred_masks
    for shape in ((20, 20), (32, 32), (7, 12)):
        assert_close(sam(x, points, input_masks=torch.ones(1, 1, *shape)).pred_masks, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [16, 48])
def test_the_processor_is_the_stock_one_with_only_the_padding_that_a_batch_needs(size, tmp_path):
    transformers.SamProcessor(transformers.SamImageProcessor(image_mean=[0.1, 0.2, 0.3])).save_pretrained(tmp_path)
    processor = sam_processor(tmp_path, size)
    photos = [torch.randint(256, (3, height, 96), dtype=torch.uint8) for height in (24, 48)]
    given = {"input_points": [[[[48, 12]]]] * 2, "segmentation_maps": [photo[0] for photo in photos]}
    inputs = processor(photos, **given, return_tensors="pt")
    assert inputs["pixel_values"].shape == (2, 3, size // 2, size)
    assert inputs["input_points"][0].flatten().tolist() == [size / 2, size / 8]
    assert inputs["labels"].shape == (2, size // 4, size // 4)

    upper_eighth = torch.where(torch.arange(size) < size // 8, 1.0, -1.0)[:, None].expand(2, 1, 1, size, size)
    masks = processor.post_process_masks(upper_eighth, inputs["original_sizes"], inputs["reshaped_input_sizes"])
    assert [mask.sum().item() for mask in masks] == [12 * 96] * 2

    processor.save_pretrained(tmp_path / "again")
    stock = transformers.AutoProcessor.from_pretrained(tmp_path / "again")
    assert list(stock.image_processor.image_mean) == [0.1, 0.2, 0.3]
    inputs["pixel_values"] = F.pad(inputs["pixel_values"], (0, 0, 0, size // 2))
    assert_close(dict(inputs), dict(stock(photos, **given, return_tensors="pt")))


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
    with pytest.raises(ValueError, match="whole square, not of 3 x 5"):
        speed_up_sam(small_sam())(image_embeddings=torch.randn(1, 8, 3, 5))
    for size in (0, 500, 512.0, (512, 512)):
        with pytest.raises(ValueError, match="positive multiple of 16"):
            sam_processor("never read", size)
    patched = small_sam()
    patched.vision_encoder.layers[1].forward = print
    with pytest.raises(ValueError, match="patched or wrapped"):
        speed_up_sam(patched)
    assert type(patched) is transformers.SamModel


@pytest.mark.parametrize("call", [speed_up_sam, sam_processor])
def test_an_old_transformers_is_refused_with_the_remedy(call, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "4.57.6")
    with pytest.raises(ImportError, match=r'pip install "transformers>=5\.4"'):
        call("never read")


@pytest.mark.ci
def test_it_compiles_as_one_graph_at_another_shape():
    sam, x, points = speed_up_sam(small_sam()), torch.randn(1, 3, 7, 32), 7 * torch.rand(1, 1, 1, 2)
    compiled = torch.compile(sam, fullgraph=True, backend="eager")
    assert_close(compiled(x, points).pred_masks, sam(x, points).pred_masks, rtol=0, atol=1e-4)


@pytest.mark.ci
def test_importing_the_package_does_not_import_transformers():
    assert python("import sys, timm_rope_vit; print('transformers' in sys.modules)").strip() == "False"
