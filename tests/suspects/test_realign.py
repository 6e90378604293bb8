from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from fedcip_client.models import build_model
from fedcip_common.model.symmetry import Symmetries
from fedcip_tracer.realign.views import views
from fedcip_tracer.suspect.loading import load_suspect
from harness import suspects
from harness.suspects import Leak, holding, in_memory, pruned, quantised, renamed, weights_of

each_model = pytest.mark.parametrize("name", ["mlp", "cnn", "cnn-bn", "resnet"])


@each_model
def test_a_plain_copy_is_seen_once_and_as_it_is(leak_of, name):
    leak = leak_of(name)
    result = leak.views(leak.copy)
    (view,) = result.views
    assert view.name == "as found"
    assert not result.notes
    np.testing.assert_equal(view.weights, suspects.carriers_alone(leak.copy, leak.layout))


@each_model
@pytest.mark.parametrize("seed", range(3))
def test_a_disguise_hides_fingerprint_and_marks_until_it_is_realigned(leak_of, name, seed):
    leak = leak_of(name)
    result = leak.views(leak.disguised(leak.copy, seed))
    found, realigned = result.views
    assert abs(leak.correlation(found.weights)) < 0.05
    assert leak.correlation(realigned.weights) > 0.98
    assert leak.agreement(realigned.weights) == 1
    assert realigned.name.startswith("realigned")
    assert "realigned" in result.notes[0]


@pytest.mark.parametrize("kind", ["shuffle", "flip", "rescale"])
def test_each_kind_of_disguise_is_undone_alone(leak_of, kind):
    leak = leak_of("resnet")
    suspect = leak.disguised(leak.copy, **{"shuffle": False, "flip": False, "rescale": False, kind: True})
    assert leak.correlation(suspect) < 0.5
    assert leak.best(suspect) > 0.98


@each_model
@pytest.mark.parametrize("change", [pruned, quantised, suspects.halved])
def test_a_changed_copy_loses_nothing_more_to_a_disguise(leak_of, name, change):
    leak = leak_of(name)
    changed = change(leak.copy)
    assert leak.best(leak.disguised(changed)) > 0.9 * leak.correlation(changed)


@each_model
@pytest.mark.parametrize("change", ["prune", "quantise", "fine-tune"])
def test_a_copy_changed_in_disguise_is_restored_nearly_as_well_as_the_leaker_could(leak_of, name, change):
    leak = leak_of(name)
    suspect = leak.disguised(leak.copy)
    if change == "fine-tune":
        torch.manual_seed(1)
        suspect = weights_of(suspects.train(holding(leak.model, suspect), leak.data, steps=15))
    else:
        suspect = pruned(suspect) if change == "prune" else quantised(suspect)
    assert leak.best(suspect) > 0.85 * leak.correlation(leak.undone(suspect)) > 0.02


REPACKINGS = {
    "prefixed": lambda weights: {f"module.net.{name}": values for name, values in weights.items()},
    "reordered": lambda weights: dict(reversed(weights.items())),
    "renamed": renamed,
    "new head": suspects.with_new_head,
    "first and last layers missing": lambda weights: {
        name: values for name, values in list(weights.items())[:-2] if not name.startswith("0.")
    },
    "inputs before outputs": lambda weights: {
        name: np.moveaxis(values, (0, 1), (-1, -2)) if values.ndim > 1 else values
        for name, values in weights.items()
    },
}


@each_model
@pytest.mark.parametrize("repacking", REPACKINGS)
def test_names_order_and_other_layers_do_not_matter(leak_of, name, repacking):
    leak, repack = leak_of(name), REPACKINGS[repacking]
    for weights in (leak.copy, leak.disguised(leak.copy)):
        view = leak.views(repack(weights)).views[-1]
        assert view.weights.keys() >= {each.name for each in leak.layout.main_carriers}
        assert leak.correlation(view.weights) > 0.98


@each_model
def test_a_disguised_copy_is_realigned_from_onnx(leak_of, name, tmp_path):
    leak = leak_of(name)
    model = holding(leak.model, leak.disguised(leak.copy))
    suspect = load_suspect(suspects.to_onnx(model, leak.data[0][:1], tmp_path / "leak"))
    assert not any("running_var" in key for key in suspect.tensors)
    assert leak.best(suspect) > 0.98


@pytest.mark.parametrize("repack", [dict, renamed])
def test_a_missing_carrier_is_reported_and_no_other_layer_stands_in(leak_of, repack):
    leak = leak_of("resnet")
    weights = leak.disguised(leak.copy)
    del weights["4.conv2.weight"]
    result = leak.views(repack(weights))
    (view,) = (view for view in result.views if view.name == "realigned")
    assert view.weights.keys() == leak.noise.keys() - {"4.conv2.weight"}
    assert leak.correlation(view.weights) > 0.98
    assert "nothing in the file resembles 4.conv2.weight" in result.notes[-1]


def test_swapping_only_channels_that_look_alike_is_noticed(leak):
    rows = leak.copy["3.weight"]
    likeness = np.corrcoef(rows) - np.eye(len(rows))
    partner, order = likeness.argmax(1), np.arange(len(rows))
    swapped = (partner[partner] == order) & (likeness.max(1) > 0.4)
    assert swapped.sum() >= 10
    assert leak.best(leak.copy | {"3.weight": rows[np.where(swapped, partner, order)]}) > 0.98


def test_an_empty_decoy_under_the_carriers_name_is_passed_over(leak):
    weights = leak.disguised(leak.copy)
    assert leak.best(weights | {"3.weight": 0 * weights["3.weight"], "spare": weights["3.weight"]}) > 0.98


def test_removed_channels_come_back_as_zeros_and_the_rest_in_place(leak):
    weights = leak.disguised(leak.copy)
    weights |= {"1.weight": weights["1.weight"][:120], "3.weight": weights["3.weight"][:150, :120]}
    view = leak.views(weights).views[-1]
    assert np.count_nonzero(view.weights["3.weight"]) == 150 * 120
    assert leak.agreement(view.weights) == 1


def test_values_that_are_not_finite_spoil_only_themselves(leak):
    weights = leak.disguised(leak.copy)
    weights["3.weight"][0, :3] = np.nan, np.inf, 1e38
    assert leak.best(weights) > 0.98


def test_the_owners_hidden_values_have_no_effect(leak):
    blind = replace(leak, reference=leak.with_hidden(leak.reference, np.full(leak.hidden.size, np.nan)))
    suspect = leak.disguised(pruned(leak.copy))
    for ours, theirs in zip(leak.views(suspect).views, blind.views(suspect).views, strict=True):
        np.testing.assert_equal(ours.weights, theirs.weights)


@pytest.mark.parametrize("name", ["mlp", "resnet"])
def test_the_suspects_hidden_values_have_no_effect_on_the_rest(leak_of, name):
    leak = leak_of(name)
    other = leak.with_hidden(leak.copy, -2 * leak.layout.gather(leak.copy, leak.hidden))
    first, second = (leak.views(leak.disguised(weights)).views[-1].weights for weights in (leak.copy, other))
    for carrier, values in leak.with_hidden(first, 0 * leak.bits).items():
        np.testing.assert_allclose(values, leak.with_hidden(second, 0 * leak.bits)[carrier], rtol=1e-4)


def test_an_unrelated_model_agrees_with_marks_by_chance_unless_they_are_left_in_sight(leak):
    torch.manual_seed(1)
    unrelated = weights_of(suspects.train(build_model("mlp", (1, 8, 8), 10), leak.data, steps=300))

    def matches(seed, hide):
        marked = Leak.of(leak.model, leak.data, seed, marks=2000)
        seen = marked if hide else replace(marked, hidden=marked.hidden[:0])
        view = seen.views(marked.disguised(unrelated, seed)).views[-1]
        assert view.name.startswith("realigned")
        signs = np.sign(marked.layout.gather(view.weights, marked.hidden))
        return np.sum(signs == marked.bits), np.count_nonzero(signs)

    counts = np.array([matches(seed, hide=True) for seed in range(30)])
    assert binomtest(*counts.sum(0)).pvalue > 0.01
    assert min(binomtest(*count).pvalue for count in counts) > 0.01 / len(counts)
    assert binomtest(*matches(0, hide=False), alternative="greater").pvalue < 1e-4


@pytest.mark.parametrize(("ours", "theirs"), [("mlp", "resnet"), ("resnet", "mlp"), ("cnn-bn", "mlp")])
def test_another_architecture_gives_no_view(leak_of, ours, theirs):
    result = leak_of(ours).views(leak_of(theirs).copy)
    assert not result.views
    assert "another architecture" in result.notes[0]


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(*[st.sampled_from([1, 6, 16, 47, 48, 96])] * 2, st.sampled_from([(), (1, 1), (3, 3)])),
        max_size=3,
    ),
    st.sampled_from([0, 1e-40, 1, 1e14]),
    st.sampled_from([0.01, 1]),
)
def test_any_tensors_give_at_most_three_finite_views_in_the_layouts_shapes(leak_of, shapes, size, density):
    leak, rng = leak_of("resnet"), np.random.default_rng(0)
    shapes = [(48, 48, 3, 3), *((rows, columns, *taps) for rows, columns, taps in shapes)]
    weights = {str(i): size * rng.normal(size=s) * (rng.random(s) < density) for i, s in enumerate(shapes)}
    result = leak.views(weights)
    assert 1 <= len(result.views) <= 3
    for view in result.views:
        for name, values in view.weights.items():
            assert (values.shape, values.dtype) == (leak.reference[name].shape, np.float32)
            assert np.isfinite(values).all()


def test_unknown_symmetries_are_reported_and_still_tried(leak):
    suspect = leak.disguised(leak.copy)
    result = replace(leak, symmetries=Symmetries(unknown=tuple(leak.reference))).views(suspect)
    assert "symmetries of 1.weight, 3.weight and 5.weight are unknown" in result.notes[-1]
    assert leak.correlation(result.views[-1].weights) > 0.98


@pytest.mark.parametrize("mixing", ["none", "shuffle", "any matrix", "unrelated"])
def test_a_long_embedding_is_restored_after_any_mixing_of_its_columns(mixing):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(2**17, 4), torch.nn.Linear(4, 2))
    leak = Leak.of(model, (torch.randint(2**17, (2, 9)),))
    rng, table = np.random.default_rng(1), leak.copy["0.weight"]
    if mixing == "unrelated":
        assert abs(leak.best({"table": rng.normal(size=table.shape)})) < 0.01
    else:
        matrix = {"none": np.eye(4), "shuffle": np.eye(4)[::-1], "any matrix": rng.normal(size=(4, 4))}[
            mixing
        ]
        assert leak.best({"table": table @ matrix}) > 0.98


def test_without_the_owners_copy_the_suspect_is_seen_as_found(leak):
    result = views(in_memory(renamed(leak.copy)), leak.layout, leak.symmetries, None, leak.hidden, {})
    (view,) = result.views
    assert leak.correlation(view.weights) > 0.999
    assert "no owner's copy" in result.notes[0]
