"""Builds the architectures that a model directory can name."""

from collections import OrderedDict

from torch import nn

from salt_common.errors import InputError

SMALL_RESNET = "small_resnet"
CIFAR_RESNET18 = "cifar_resnet18"


def build_network(architecture: str, class_count: int) -> nn.Module:
    """Return a randomly initialized network with `class_count` outputs.

    Raises:
        InputError: `architecture` is not small_resnet, cifar_resnet18, timm/NAME or torchvision/NAME.
    """
    library, _, name = architecture.partition("/")
    if architecture == SMALL_RESNET:
        return _build_small_resnet(class_count)
    if architecture == CIFAR_RESNET18:
        network = build_network("torchvision/resnet18", class_count)
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        return network
    if library == "timm":
        import timm

        if timm.is_model(name):
            return timm.create_model(name, num_classes=class_count)
    elif library == "torchvision":
        from torchvision import models

        if name in models.list_models(models):
            return models.get_model(name, num_classes=class_count)
    raise InputError(
        f"Unknown architecture {architecture!r}. Use {CIFAR_RESNET18}, {SMALL_RESNET}, timm/NAME or torchvision/NAME."
    )


def _build_small_resnet(class_count: int) -> nn.Module:
    """Return a network of three residual blocks for 16 × 16 images, with ResNet's module names."""
    from torchvision.models.resnet import BasicBlock

    def build_block(in_channels: int, out_channels: int, stride: int) -> nn.Module:
        shortcut = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
        )
        return BasicBlock(in_channels, out_channels, stride, shortcut)

    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 32, 3, padding=1, bias=False),
            bn1=nn.BatchNorm2d(32),
            relu=nn.ReLU(),
            maxpool=nn.MaxPool2d(2),
            layer1=build_block(32, 32, 1),
            layer2=build_block(32, 64, 2),
            layer3=build_block(64, 64, 1),
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(64, class_count),
        )
    )
