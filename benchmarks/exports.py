"""The models that are exported from PyTorch."""

import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn.functional import interpolate
from workloads import noise, pictures, texts, without_types

CLASSIFIERS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
# Architectures of transformers that get random weights, with the side of their pictures.
BACKBONES = {
    "mobilenet": ("mobilenet_v2", 224),
    "convnext": ("convnext", 224),
    "swin": ("swin", 224),
    "segformer": ("segformer", 512),
}


class TextEncoder(nn.Module):
    def __init__(self, repo):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(repo)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids).last_hidden_state


class Classifier(nn.Module):
    def __init__(self, repo):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(repo)

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, mask))[0]


def untrained(architecture, feed, **settings):
    """Its batch norms take their statistics from the feed, or the signal would die away."""
    torch.manual_seed(0)
    module = FirstOutput(
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    ).eval()
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.train().momentum = 1
    with torch.no_grad():
        module(*map(torch.from_numpy, feed.values()))
    return module


def convolution(inputs, outputs, size=1, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitBlock(nn.Module):
    """Half of the channels pass by a residual pair of a dense and a depthwise convolution."""

    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.first = convolution(inputs, outputs)
        self.residual = nn.Sequential(convolution(half, half, 3), convolution(half, half, 5, groups=half))
        self.last = convolution(3 * half, outputs)

    def forward(self, x):
        left, right = self.first(x).chunk(2, dim=1)
        return self.last(torch.cat([left, right, right + self.residual(right)], dim=1))


class UNet(nn.Module):
    """In the manner of a detector, with random weights: splits, concatenations and three kinds of upsampling."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList(
            nn.Sequential(convolution(inputs, outputs, 3, stride=2), SplitBlock(outputs, outputs))
            for inputs, outputs in [(3, 32), (32, 64), (64, 128), (128, 256)]
        )
        self.decoder = nn.ModuleList(SplitBlock(3 * width, width) for width in (128, 64, 32))
        self.head = nn.Conv2d(32, 7, 1)

    def forward(self, pixel_values):
        levels = [pixel_values]
        for stage in self.encoder:
            levels.append(stage(levels[-1]))
        x = levels.pop()
        for stage, mode in zip(self.decoder, ["nearest", "bilinear", "nearest"]):
            x = stage(torch.cat([interpolate(x, scale_factor=2, mode=mode), levels.pop()], dim=1))
        boxes, scores = self.head(x).split([4, 3], dim=1)
        maps = torch.cat([boxes, scores.sigmoid()], dim=1)
        return interpolate(maps, size=pixel_values.shape[2:], mode="bicubic", align_corners=True)


def recipe(name):
    """The module, an example feed, and the axes that are dynamic in each of its inputs."""
    text_axes = {0: Dim("batch", max=256), 1: Dim("tokens", max=512)}
    if name == "bert":
        return TextEncoder("google-bert/bert-base-uncased"), texts(1, 3, 40), text_axes
    if name == "modernbert":
        feeds = without_types(texts(1, 3, 40))
        return untrained(name, *feeds, num_hidden_layers=6), feeds, text_axes
    if name == "wav2vec2":
        model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
        return FirstOutput(model), noise("input_values", 16000), {1: Dim.AUTO}
    if name in BACKBONES:
        architecture, side = BACKBONES[name]
        feeds = pictures((1, side, side))
        # The exporter fails on Swin's fused attention.
        return untrained(architecture, *feeds, attn_implementation="eager" if name == "swin" else None), feeds, {}
    if name == "unet":
        torch.manual_seed(0)
        axes = {0: Dim("batch", max=16), 2: 16 * Dim("h", min=2, max=64), 3: 16 * Dim("w", min=2, max=64)}
        return UNet(), pictures((2, 64, 96)), axes
    return Classifier(CLASSIFIERS[name]), pictures((2, 224, 224)), {0: Dim("batch", max=64)}


def export(name: str, path: Path) -> None:
    module, [feed], axes = recipe(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, feed.values())),
            Path(folder, path.name),
            dynamic_shapes=(axes,) * len(feed),
            input_names=list(feed),
            output_names=["output"],
            verbose=False,
        )
        # The model comes after its data, so that an interrupted export leaves none.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))
