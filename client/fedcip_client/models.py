"""The built-in models, and the loading of a user's own."""

import inspect
from collections.abc import Callable
from math import prod

import torch
from torch import nn

from fedcip_common.errors import InputError
from fedcip_common.references import resolve, users_code

MOST_PARAMETERS = 500_000_000
"""Of a built-in model."""


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The paper's MLP: 199,210 parameters on 28 x 28 images."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(prod(shape), 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, classes),
    )


def _two_convolutions(
    shape: tuple[int, ...], classes: int, widths: tuple[int, int, int], kernel: int, batch_norm: bool
) -> nn.Module:
    channels, height, width = _image(shape)
    layers: list[nn.Module] = []
    for before, after in ((channels, widths[0]), widths[:2]):
        layers.append(nn.Conv2d(before, after, kernel, padding=kernel // 2, bias=not batch_norm))
        layers += [nn.BatchNorm2d(after)] if batch_norm else []
        layers += [nn.MaxPool2d(2), nn.ReLU()]  # The same result as ReLU first, for a quarter of its work.
    dense = nn.Linear(widths[1] * (height // 4) * (width // 4), widths[2])
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU(), nn.Linear(widths[2], classes))


def cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The paper's CNN, with the widths of the FedAvg paper: 1,663,370 parameters on 28 x 28 images."""
    return _two_convolutions(shape, classes, (32, 64, 512), kernel=5, batch_norm=False)


def cnn_bn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """A small CNN with BatchNorm that trains quickly on a CPU."""
    return _two_convolutions(shape, classes, (8, 32, 128), kernel=3, batch_norm=True)


def resnet18(shape: tuple[int, ...], classes: int) -> nn.Module:
    """ResNet18 in its CIFAR form, with a 3 x 3 stem and no first pooling: 11,173,962 parameters."""
    from torchvision import models  # Costs a second, which the other models need not pay.

    model: nn.Module = models.resnet18(num_classes=classes)
    model.conv1 = nn.Conv2d(_image(shape)[0], 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model


def ngram(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The fast text classifier: 2,097,162 parameters for two classes."""
    from fedcip_textwm.classifiers.ngram import FEATURES, NgramNet

    if shape != (FEATURES,) or classes < 2:
        raise InputError("The ngram model needs task.dataset to be text, with two classes or more.")
    return NgramNet(classes)


def _image(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise InputError(f"This model needs images of at least 4 x 4, but the samples have shape {shape}.")
    return shape


BUILT_IN: dict[str, Callable[[tuple[int, ...], int], nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "cnn-bn": cnn_bn,
    "resnet18": resnet18,
    "ngram": ngram,
}


def build_model(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build a model by its name, or by calling `package.module:factory`, with `classes` if it takes that."""
    if name in BUILT_IN:
        with torch.device("meta"):
            size = sum(each.numel() for each in BUILT_IN[name](shape, classes).parameters())
        if size > MOST_PARAMETERS:
            raise InputError(
                f"task.model: on samples of shape {shape}, {name} would have {size:,} weights. Lower "
                "task.image-size."
            )
        # Convolutions train faster in this format. A user's own model may call `view`, which it would break.
        return BUILT_IN[name](shape, classes).to(memory_format=torch.channels_last)
    if ":" not in name:
        raise InputError(
            f"task.model: there is no model {name!r}. Use {', '.join(BUILT_IN)} or package.module:factory."
        )
    factory = resolve("task.model", name)
    parameter = inspect.signature(factory).parameters.get("classes")
    if parameter and not classes and parameter.default is parameter.empty:
        raise InputError(f"task.model: {name} takes `classes`, which with task.loaders needs task.labels.")
    with users_code(f"task.model: {name} fails"):
        model = factory(classes=classes) if parameter and classes else factory()
    if not isinstance(model, nn.Module):
        raise InputError(f"task.model: {name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model
