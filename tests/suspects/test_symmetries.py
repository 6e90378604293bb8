import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision import models

from fedcip.attacks.disguise import disguise
from fedcip.provisioning.symmetries.derivation import derive
from fedcip_client.models import build_model
from fedcip_common.model.symmetry import Symmetries
from harness.suspects import holding, weights_of


class Wired(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.wiring = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, inputs):
        return self.wiring(self, inputs)


def between(*layers):
    return nn.Sequential(nn.Linear(4, 6), *layers, nn.Linear(6, 2))


def assert_same_function(model, example, symmetries):
    """On other weights than those that `derive` checked, since fresh norm layers hide mistakes."""
    rng = np.random.default_rng(1)
    weights = {
        name: rng.uniform(0.5, 1.5, values.shape).astype(np.float32) if values.ndim == 1 else values
        for name, values in weights_of(model).items()
    }
    before = holding(model, weights)(example).detach()
    after = holding(model, disguise(weights, symmetries, rng))(example).detach()
    assert (after - before).abs().max() <= 1e-3 * before.abs().max()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "sizes"), [("mlp", [200, 200]), ("cnn", [32, 64, 512]), ("cnn-bn", [8, 32, 128])]
)
def test_each_hidden_layer_may_be_shuffled(leak_of, name, sizes):
    leak = leak_of(name)
    assert [permutation.size for permutation in leak.symmetries.permutations] == sizes
    assert not leak.symmetries.unknown
    assert_same_function(leak.model, leak.data[0][:8], leak.symmetries)


def test_residual_branches_share_a_permutation():
    model, example = build_model("resnet18", (3, 8, 8), 10), torch.randn(2, 3, 8, 8)
    symmetries = derive(model, example)
    groups = [{(axis.tensor, axis.axis) for axis in group.axes} for group in symmetries.permutations]
    assert len(groups) == 12
    assert not symmetries.unknown
    (last,) = (group for group in groups if ("fc.weight", 1) in group)
    assert last >= {(f"layer4.{name}.weight", 0) for name in ("0.conv2", "0.downsample.0", "1.conv2")}
    assert_same_function(model, example, symmetries)


@pytest.mark.parametrize(
    ("layers", "freedoms"),
    [
        ([nn.ReLU()], [(False, True)]),
        ([nn.Tanh()], [(True, False)]),
        ([nn.GELU()], []),
        ([nn.BatchNorm1d(6), nn.ReLU()], [(True, True), (False, True)]),
    ],
)
def test_the_activation_decides_on_signs_and_magnitudes(layers, freedoms):
    symmetries = derive(between(*layers), torch.randn(3, 4))
    assert [(scaling.signs, scaling.magnitudes) for scaling in symmetries.scalings] == freedoms
    assert len(symmetries.permutations) == 1
    assert not symmetries.unknown


LAYERS = {
    "convolution": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, padding=1),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "prelu": lambda: nn.PReLU(4),
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "max pool": lambda: nn.MaxPool2d(3, 1, 1),
    "residual": lambda: Wired(lambda m, x: x + m.a(x.relu()), a=nn.Conv2d(4, 4, 1)),
    "gate": lambda: Wired(lambda m, x: x * m.a(x.mean((2, 3), True)).sigmoid(), a=nn.Conv2d(4, 4, 1)),
    "shared": lambda: Wired(lambda m, x: m.a(m.a(x).relu()), a=nn.Conv2d(4, 4, 1)),
    "concatenation": lambda: Wired(
        lambda m, x: m.b(torch.cat([x, m.a(x).relu()], 1)), a=nn.Conv2d(4, 3, 1), b=nn.Conv2d(7, 4, 1)
    ),
}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(sorted(LAYERS)), max_size=6))
def test_any_stack_of_layers_computes_the_same_in_disguise(kinds):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 1), *(LAYERS[k]() for k in kinds), nn.Flatten(), nn.Linear(36, 3))
    example = torch.randn(3, 2, 3, 3)
    symmetries = derive(model, example)
    assert symmetries.permutations
    assert_same_function(model, example, symmetries)


@pytest.mark.parametrize(
    "factory",
    [
        models.mobilenet_v3_small,
        models.squeezenet1_1,
        lambda: models.DenseNet(4, (2, 2), 8),
        lambda: models.ConvNeXt(
            [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
        ),
    ],
)
def test_models_of_torchvision_are_followed_throughout(factory):
    model, example = factory(), torch.randn(2, 3, 32, 32)
    symmetries = derive(model, example)
    assert len(symmetries.permutations) > 3
    assert not symmetries.unknown
    assert_same_function(model, example, symmetries)


def test_attention_is_followed_from_outside_and_unknown_within():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Wired(lambda m, x: m.c(m.b(m.a(x))[:, 0]), a=nn.Embedding(20, 8), b=encoder, c=nn.Linear(8, 2))
    example = torch.randint(20, (2, 5))
    symmetries = derive(model, example)
    assert [permutation.size for permutation in symmetries.permutations] == [8, 16]
    assert "b.self_attn.in_proj_weight" in symmetries.unknown
    assert "b.linear1.weight" not in symmetries.unknown
    assert_same_function(model, example, symmetries)


def test_two_linear_layers_in_a_row_have_more_symmetries_than_are_known():
    symmetries = derive(between(nn.Dropout()), torch.randn(3, 4))
    assert symmetries.permutations
    assert {"0.weight", "2.weight"} <= set(symmetries.unknown)


def test_an_operation_without_a_rule_makes_only_its_neighbours_unknown():
    model = between(Wired(lambda _, x: x.cumsum(1)), nn.Linear(6, 6), nn.ReLU())
    symmetries = derive(model, torch.randn(3, 4))
    assert symmetries.unknown == ("0.bias", "0.weight", "2.weight")
    assert len(symmetries.permutations) == 1


@pytest.mark.parametrize(
    "forward",
    [lambda _, x: 1 / 0, lambda _, x: x.relu() + x.tolist()[0][0]],
    ids=["raises", "works out of sight"],
)
def test_a_model_that_cannot_be_followed_is_unknown_as_a_whole(forward):
    model = between(Wired(forward))
    assert derive(model, torch.randn(3, 4)) == Symmetries(unknown=tuple(model.state_dict()))


def test_deriving_leaves_the_model_and_the_random_state_alone():
    model, example = between(nn.BatchNorm1d(6), nn.Dropout()), torch.randn(3, 4)
    weights, state = weights_of(model), torch.get_rng_state()
    symmetries = derive(model, example)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_equal(weights_of(model), weights)
    assert Symmetries.model_validate_json(symmetries.model_dump_json()) == symmetries
