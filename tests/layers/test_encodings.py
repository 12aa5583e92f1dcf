import pytest
import torch
from support import small
from torch.testing import assert_close

from timm_rope_vit import register_encoding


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


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="is taken"):
        register_encoding("rope", "axial")
