import pytest
import torch
from support import small
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("name", "text", "meaning"),
    [
        ("vit_rope_axial_tiny", {"abs_pos": "false", "qk_norm": "True"}, {"abs_pos": False, "qk_norm": True}),
        ("vit_rope_axial_tiny", {"norm_eps": "1e-2", "rope_theta": "10"}, {"norm_eps": 0.01, "rope_theta": 10}),
        ("vit_relbias_tiny", {"init_values": "None", "mlp_ratio": "1"}, {"init_values": None, "mlp_ratio": 1}),
        ("swin_relbias_tiny", {"depths": "[1, 2]", "window_size": "(2, 3)"}, {"depths": [1, 2], "window_size": (2, 3)}),
    ],
)
def test_a_value_that_arrives_as_text_gets_its_meaning(name, text, meaning):
    model, expected, x = small(name, **text), small(name, **meaning), torch.randn(1, 3, 16, 20)
    model.load_state_dict(expected.state_dict())
    assert_close(model(x), expected(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"abs_pos": "maybe"}, "abs_pos must be true or false"),
        ({"norm_eps": "1e-5x"}, "norm_eps must be a number"),
        ({"embed_dim": "1.5"}, "embed_dim must be a whole number"),
        ({"depths": "2,2"}, "depths must be a list"),
        ({"window_size": 10_000}, "more than 262,144 tokens"),
    ],
)
def test_other_values_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        small("swin_relbias_tiny", **options)
