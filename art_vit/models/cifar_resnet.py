"""The pre-activation ResNets for 32 px images (He et al. 2016), which timm lacks."""

from typing import Any

import torch.nn.functional as F
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from art_vit.errors import UserError


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.norms = nn.ModuleList(nn.BatchNorm2d(shape[0]) for shape in shapes)
        self.convs = nn.ModuleList(nn.Conv2d(*shape, padding=shape[2] // 2, bias=False) for shape in shapes)
        changes_shape = stride > 1 or inputs != self.outputs
        self.shortcut = nn.Conv2d(inputs, self.outputs, 1, stride, bias=False) if changes_shape else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch = x
        for norm, conv in zip(self.norms, self.convs, strict=True):
            branch = conv(F.relu(norm(branch)))
        return self.shortcut(x) + branch


class CifarResNet(nn.Module):
    """`depth` is 6n + 2, or 9n + 2 with `bottleneck`. In timm's registry as `resnet56_cifar` and `resnet164_cifar`."""

    def __init__(self, depth: int = 56, bottleneck: bool = False, num_classes: int = 10, in_chans: int = 3) -> None:
        super().__init__()
        layers_per_step = 9 if bottleneck else 6
        blocks_per_stage, rest = divmod(depth - 2, layers_per_step)
        if rest or blocks_per_stage < 1:
            raise UserError(f"`depth` must be {layers_per_step}n + 2, not {depth}.")
        self.num_classes = num_classes
        self.stem = nn.Conv2d(in_chans, 16, 3, padding=1, bias=False)
        self.blocks = nn.Sequential()
        channels = 16
        for width in (16, 32, 64):
            for index in range(blocks_per_stage):
                block = _Block(channels, width, 2 if index == 0 and width > 16 else 1, bottleneck)
                self.blocks.append(block)
                channels = block.outputs
        self.norm = nn.BatchNorm2d(channels)
        self.head = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.norm(self.blocks(self.stem(x)))).mean((2, 3)))

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(self.head.in_features, num_classes)


_DATA = {
    "input_size": (3, 32, 32),
    "num_classes": 10,
    "mean": (0.5, 0.5, 0.5),
    "std": (0.25, 0.25, 0.25),
    "crop_pct": 1.0,
    "first_conv": "stem",
    "classifier": "head",
}
default_cfgs = generate_default_cfgs({"resnet56_cifar": _DATA, "resnet164_cifar": _DATA})


@register_model
def resnet56_cifar(pretrained: bool = False, **kwargs: Any) -> CifarResNet:
    return build_model_with_cfg(CifarResNet, "resnet56_cifar", pretrained, **{"depth": 56, **kwargs})


@register_model
def resnet164_cifar(pretrained: bool = False, **kwargs: Any) -> CifarResNet:
    settings = {"depth": 164, "bottleneck": True, **kwargs}
    return build_model_with_cfg(CifarResNet, "resnet164_cifar", pretrained, **settings)
