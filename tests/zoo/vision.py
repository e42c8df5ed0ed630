"""Classification, detection and segmentation."""

import itertools

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.data import default_collate

from tests.zoo.case import ROWS, SEQ2SEQ, SHALLOW, SMALL, case, classes, normal, task, without_zeros

IMAGE = {"image_size": 8, "patch_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1], "layer_type": "basic"}


def pictures(size=8):
    return {"pixel_values": normal(3, size, size), "labels": classes(3)}


def vit_model(sizes=SMALL):
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, **IMAGE, hidden_dropout_prob=0.1, num_labels=3))


def convolution(inputs, outputs, **options):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    return nn.Sequential(layer, nn.GroupNorm(2, outputs), nn.SiLU(), nn.Dropout2d(0.1))


@case("vision", parallel=True)
def vit():
    return task(vit_model(), pictures())


@case("vision")
def swin():
    sizes = {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}
    config = hf.SwinConfig(**sizes, drop_path_rate=0.2, num_labels=3, initializer_range=0.2)
    return task(hf.SwinForImageClassification(config), pictures())


@case("vision")
def convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [8, 8], "depths": [1, 1], "patch_size": 2, "layer_scale_init_value": 1.0}
    config = hf.ConvNextConfig(**sizes, drop_path_rate=0.2, num_labels=3, initializer_range=0.2)
    return task(hf.ConvNextForImageClassification(config), pictures())


@case("vision", batch_norm=True)
def resnet():
    return task(hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET, num_labels=3)), pictures(16))


@case("vision", parallel=True)
def convnet_with_class_weights():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), convolution(8, 8), convolution(8, 8), nn.Flatten(), nn.Linear(128, 3))
    return task(model, (normal(3, 4, 4), classes(3)), loss=nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0])))


@case("vision")
def convnet_with_batch_norm_in_the_head():
    head = nn.Sequential(nn.Flatten(), nn.Linear(128, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    model = nn.Sequential(convolution(3, 8), convolution(8, 8), head)
    return task(model, (normal(3, 4, 4), classes(3)), loss=F.cross_entropy)


@case("vision")
def vit_with_mixup():
    def step(model, batch):
        images, labels = batch["pixel_values"], batch["labels"]
        share, order = 0.7 if torch.rand(()) < 0.5 else 1.0, torch.randperm(len(images))
        logits = model(share * images + (1 - share) * images[order]).logits
        return share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels[order])

    return task(vit_model(SHALLOW), pictures(), step=step)


def detection(model, size):
    """DETR's set loss. transformers' own matcher needs SciPy, and with three queries every matching can be tried."""

    def collate(rows):
        return default_collate([row["image"] for row in rows]), [row["objects"] for row in rows]

    def step(model, batch):
        output, errors = model(batch[0]), []
        labels = torch.full(output.logits.shape[:2], 2)
        for row, (kinds, boxes) in enumerate(batch[1]):
            with torch.no_grad():
                cost = torch.cdist(output.pred_boxes[row], boxes) - output.logits[row].softmax(-1)[:, kinds]
            cost, matchings = cost.tolist(), itertools.permutations(range(3), len(kinds))
            queries = list(min(matchings, key=lambda chosen: sum(cost[q][n] for n, q in enumerate(chosen))))
            labels[row, queries] = kinds
            errors.append((output.pred_boxes[row, queries] - boxes).abs())
        errors, weights = torch.cat(errors), output.logits.new_tensor([1, 1, 0.1])
        return F.cross_entropy(output.logits.transpose(1, 2), labels, weights) + errors.sum() / max(len(errors), 1)

    objects = [(torch.randint(2, (count,)), torch.rand(count, 4)) for count in classes(3).tolist()]
    return task(model, {"image": normal(3, size, size), "objects": objects}, step=step, collate=collate)


@case("detection")
def yolos():
    sizes = {"image_size": [8, 8], "patch_size": 4, "num_detection_tokens": 3, "num_labels": 2}
    model = hf.YolosForObjectDetection(hf.YolosConfig(**SHALLOW, **sizes, hidden_dropout_prob=0.1))
    return detection(without_zeros(model), 8)


@case("detection")
def detr():
    backbone = hf.ResNetConfig(**RESNET, out_features=["stage2"])
    config = hf.DetrConfig(backbone_config=backbone, **SEQ2SEQ, num_queries=3, num_labels=2, init_std=0.2)
    return detection(without_zeros(hf.DetrForObjectDetection(config)), 16)


@case("detection")
def centernet():
    def loss(output, target):
        centres, chance = target[:, 0], output[:, 0].sigmoid()
        focal = torch.where(centres > 0, (1 - chance) ** 2 * chance.log(), chance**2 * (1 - chance).log())
        sizes = ((output[:, 1:] - target[:, 1:]).abs() * centres[:, None]).sum()
        return (0.1 * sizes - focal.sum()) / centres.sum().clamp(min=1)

    model = nn.Sequential(convolution(3, 8, stride=2), convolution(8, 8), nn.Conv2d(8, 3, 1))
    targets = torch.cat([torch.rand(ROWS, 1, 4, 4) < 0.05, torch.rand(ROWS, 2, 4, 4)], 1)
    return task(model, (normal(3, 8, 8), targets), loss=loss)


class UNet(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.down, self.middle, self.up = convolution(inputs, 8), convolution(8, 8), convolution(16, 8)
        self.head = nn.Conv2d(8, outputs, 1)

    def forward(self, images, condition=0.0):
        skip = self.down(images) + condition
        middle = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([skip, middle], 1)))


@case("segmentation")
def unet_with_dice():
    def loss(logits, labels):
        chances, hot = logits.softmax(1), F.one_hot(labels, 3).movedim(-1, 1)
        dice = (2 * (chances * hot).sum((0, 2, 3)) + 1) / ((chances + hot).sum((0, 2, 3)) + 1)
        return 1 - dice.mean() + F.cross_entropy(logits, labels)

    return task(UNet(3, 3), (normal(3, 4, 4), classes(3, 4, 4)), loss=loss)


@case("segmentation")
def unet_with_hard_pixels():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none").flatten().topk(100).values.mean()

    return task(UNet(3, 3), (normal(3, 4, 4), classes(3, 4, 4)), step=step)


@case("segmentation")
def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8], "patch_sizes": [3, 3], "strides": [2, 2]}
    sizes |= {"num_attention_heads": [1, 2], "mlp_ratios": [1, 1], "num_encoder_blocks": 2, "decoder_hidden_size": 8}
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(**sizes, num_labels=3, initializer_range=0.2))
    labels = classes(4, 8, 8)
    return task(model, {"pixel_values": normal(3, 8, 8), "labels": labels.masked_fill(labels == 3, 255)})
