"""A tiny model of each family, for 32 px images and 5 classes."""

import timm
import torch
import torchvision
from tiny import enliven

from art_vit.models import CifarResNet

SHAPE = (3, 32, 32)
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": 5}


def _timm(name, **changes):
    return lambda: timm.create_model(name, **{**_VIT, **changes})


def _hybrid():
    stem = timm.models.resnetv2.ResNetV2(
        (1,), channels=(128,), num_classes=0, global_pool="", stem_chs=32, preact=False
    )
    embedding = lambda **kw: timm.layers.HybridEmbed(stem, **{**kw, "patch_size": 2})  # noqa: E731
    return timm.models.VisionTransformer(**_VIT, embed_layer=embedding)


def _transformers(kind, head="ForImageClassification", **changes):
    def make():
        import transformers

        sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
        settings = changes or {"patch_size": 8, **sizes}
        return getattr(transformers, kind + head)(
            getattr(transformers, kind + "Config")(image_size=32, num_labels=5, **settings)
        )

    return make


_SWIN = {"patch_size": 4, "embed_dim": 12, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
# The row of the table in docs/models.md, and the model.
FAMILIES = {
    "vit": ("timm ViT", _timm("vit_tiny_patch16_224")),
    "registers": ("timm ViT", _timm("vit_tiny_patch16_224", reg_tokens=2, qk_norm=True)),
    "average-pool": ("timm ViT", _timm("vit_tiny_patch16_224", class_token=False, global_pool="avg")),
    "attention-pool": ("timm ViT", _timm("vit_tiny_patch16_224", class_token=False, global_pool="map")),
    "hybrid": ("timm ViT", _hybrid),
    "deit": ("timm ViT", _timm("deit3_small_patch16_224")),
    "distilled": ("timm distilled DeiT", _timm("deit_tiny_distilled_patch16_224")),
    "cait": ("timm CaiT", _timm("cait_xxs24_224")),
    "beit": ("timm BEiT", _timm("beit_base_patch16_224")),
    "eva": ("timm Eva", _timm("eva02_tiny_patch14_224")),
    "swin": (
        "timm Swin",
        lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=32, num_classes=5, **_SWIN),
    ),
    "torchvision": (
        "torchvision ViT",
        lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 24, 48, num_classes=5),
    ),
    "hf-vit": ("transformers ViT", _transformers("ViT")),
    "hf-deit": ("transformers DeiT", _transformers("DeiT")),
    "hf-distilled": ("transformers DeiT", _transformers("DeiT", "ForImageClassificationWithTeacher")),
    "hf-dinov2": ("transformers DINOv2", _transformers("Dinov2")),
    "hf-swin": ("transformers Swin", _transformers("Swin", **_SWIN)),
    "resnet": ("ResNet", lambda: timm.create_model("resnet10t", channels=(8, 8, 8, 8), num_classes=5)),
    "torchvision-resnet": (
        "ResNet",
        lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5),
    ),
    "hf-resnet": ("ResNet", _transformers("ResNet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
    "cifar-resnet": ("ResNet", lambda: CifarResNet(11, bottleneck=True, num_classes=5)),
    "bit": ("BiT", lambda: timm.models.resnetv2.ResNetV2([1, 1], channels=(128, 128), stem_chs=32, num_classes=5)),
}


def build(name):
    torch.manual_seed(0)
    return enliven(FAMILIES[name][1]())
