"""Models that people build around VGG's kind of convolution, as they are usually written. The weights are random."""

import torch
import torchvision
from torch import nn
from torch.nn import functional


class UNet(nn.Module):
    """A VGG encoder, and a decoder with group norm, upsampling and skips."""

    def __init__(self, encoder=None, widths=(64, 128, 256, 512, 512)):
        super().__init__()
        self.encoder = torchvision.models.vgg16().features[:30] if encoder is None else encoder
        self.decoder = nn.ModuleList(self.block(widths[i] + widths[i + 1], widths[i]) for i in reversed(range(4)))
        self.out = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def block(inputs, outputs):
        first = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU(inplace=True)
        return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU())

    def forward(self, x):
        skips = []
        for start, stop in (0, 4), (4, 9), (9, 16), (16, 23), (23, 30):
            skips.append(x := self.encoder[start:stop](x))
        for block, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([functional.interpolate(x, skip.shape[2:], mode="bilinear"), skip], 1))
        return self.out(x)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(8, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(8, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.shortcut(x) + self.conv2(functional.silu(self.norm2(self.conv1(functional.silu(self.norm1(x))))))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Conv2d(width, 3 * width, 1)

    def forward(self, x):
        q, k, v = (part.view(*x.shape[:2], -1).mT for part in self.qkv(x).chunk(3, 1))
        return x + functional.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)


def vae_decoder(width=128):
    """In the style of latent diffusion's: it takes four channels, and enlarges them eight times."""
    layers, inputs = [nn.Conv2d(4, 4 * width, 3, padding=1), Attention(4 * width)], 4 * width
    for outputs in (4 * width, 2 * width, width):
        layers += Residual(inputs, outputs), nn.Upsample(scale_factor=2), nn.Conv2d(outputs, outputs, 3, padding=1)
        inputs = outputs
    return nn.Sequential(*layers, nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))


class DenseBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        outputs = [width // 2] * 4 + [width]
        self.convs = nn.ModuleList(nn.Conv2d(width + i * width // 2, n, 3, padding=1) for i, n in enumerate(outputs))

    def forward(self, x):
        maps = [x]
        for conv in self.convs[:-1]:
            maps.append(functional.leaky_relu(conv(torch.cat(maps, 1)), 0.2, inplace=True))
        return x + 0.2 * self.convs[-1](torch.cat(maps, 1))


def esrgan(width=64, blocks=12):
    """In the style of ESRGAN's generator, with fewer dense blocks: it enlarges an image four times."""
    layers = [nn.Conv2d(3, width, 3, padding=1), *(DenseBlock(width) for _ in range(blocks))]
    for _ in range(2):
        layers += nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))


def ssd_backbone():
    return torchvision.models.detection.ssd300_vgg16(weights_backbone=None).backbone
