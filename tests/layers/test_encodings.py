import pytest
import timm
import torch
from support import small
from timm.layers import create_feature_extractor
from torch.testing import assert_close

from timm_rope_vit import AxialRope, register_encoding


@register_encoding("rel_bias", "test-slope")
class Slope(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()

    def forward(self, grid: tuple[int, int]):
        dy, dx = torch.arange(1 - grid[0], grid[0]), torch.arange(1 - grid[1], grid[1])
        return (0.5 * dy[:, None] - dx)[None]


@pytest.mark.parametrize(
    ("name", "size"), [("vit_relbias_tiny", 16), ("vit_relbias_tiny", 104), ("swin_relbias_tiny", 18)]
)
def test_a_registered_bias_acts_as_a_table_of_its_values(name, size):
    custom, table = small(name, rel_bias="test-slope"), small(name, img_size=size)
    table.load_state_dict(custom.state_dict(), strict=False)
    for module in table.modules():
        if hasattr(module, "table"):
            module.table.data[:] = Slope(None)(module.grid)
            module.prefix = None
    x = torch.randn(2, 3, size, size)
    assert_close(custom(x), table(x))
    assert_close(torch.jit.script(custom)(x), table(x))


@register_encoding("rope", "test-wrapper")
class Wrapper(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.axial = AxialRope(spec.head_dim, spec.rope_theta, grid=spec.grid)

    def forward(self, grid):
        height, width = grid
        return self.axial(grid).view(height * width, 1, -1)


@pytest.mark.parametrize("name", ["vit_rope_axial_tiny", "swin_rope_axial_tiny"])
def test_a_rope_written_for_a_grid_serves_subsets_small_maps_and_fx(name):
    custom, axial, x = small(name, rope="test-wrapper"), small(name), torch.randn(2, 3, 12, 20)
    axial.load_state_dict({key.replace(".axial", ""): value for key, value in custom.state_dict().items()})
    assert_close(custom(x), axial(x))
    assert_close(create_feature_extractor(custom, {"norm": "features"})(x)["features"], axial.forward_features(x))
    if name.startswith("vit"):
        keep = torch.tensor([[14, 2, 7], [0, 1, 5]])
        assert_close(custom.forward_features(x, keep), axial.forward_features(x, keep))


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="is taken"):
        register_encoding("rope", "axial")


@register_encoding("rel_bias", "test-own-start")
class OwnStart(Slope):
    def __init__(self, spec):
        super().__init__(spec)
        self.mix = torch.nn.Linear(1, 1)
        self.reset_parameters()

    def reset_parameters(self):
        torch.nn.init.constant_(self.mix.weight, 3.0)


def test_a_registered_encoding_keeps_its_own_start_and_is_asked_about_a_grid():
    model = timm.create_model("vit_relbias_tiny", rel_bias="test-own-start", depth=1)
    assert model.blocks[0].attn.rel_bias.mix.weight.item() == 3
    model.init_weights()
    assert model.blocks[0].attn.rel_bias.mix.weight.item() == 3
    assert model(torch.randn(1, 3, 32, 48)).shape == (1, 1000)
