"""The DARTS supernet and its first-order search step, as the paper describes them.

This module shares no code with edgenas. It is the speed baseline and the tests' numerical oracle.
"""

import torch
from torch import nn
from torch.nn import functional


def create_batch_norm(channels):
    return nn.BatchNorm2d(channels, affine=False)


class Zero(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride

    def forward(self, x):
        return x[:, :, :: self.stride, :: self.stride] * 0


class FactorizedReduce(nn.Module):
    def __init__(self, channels_in, channels):
        super().__init__()
        self.halves = nn.ModuleList(
            nn.Conv2d(channels_in, channels // 2, 1, 2, bias=False) for _ in range(2)
        )
        self.norm = create_batch_norm(channels)

    def forward(self, x):
        x = x.relu()
        shifted = x[:, :, 1:, 1:]
        if x.shape[2] % 2 or x.shape[3] % 2:
            shifted = functional.pad(shifted, (0, 1, 0, 1))
        return self.norm(torch.cat([self.halves[0](x), self.halves[1](shifted)], 1))


def create_projection(channels_in, channels):
    return nn.Sequential(
        nn.ReLU(), nn.Conv2d(channels_in, channels, 1, bias=False), create_batch_norm(channels)
    )


def create_separable_conv(channels, kernel, stride, dilation=1):
    padding = dilation * (kernel - 1) // 2
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels, bias=False),
        nn.Conv2d(channels, channels, 1, bias=False),
        create_batch_norm(channels),
    )


def create_ops(channels, stride):
    return nn.ModuleList(
        [
            Zero(stride),
            nn.Sequential(nn.MaxPool2d(3, stride, 1), create_batch_norm(channels)),
            nn.Sequential(
                nn.AvgPool2d(3, stride, 1, count_include_pad=False), create_batch_norm(channels)
            ),
            nn.Identity() if stride == 1 else FactorizedReduce(channels, channels),
            *(
                nn.Sequential(
                    create_separable_conv(channels, kernel, stride),
                    create_separable_conv(channels, kernel, 1),
                )
                for kernel in (3, 5)
            ),
            *(create_separable_conv(channels, kernel, stride, dilation=2) for kernel in (3, 5)),
        ]
    )


class Cell(nn.Module):
    def __init__(self, channels_in, channels, reduces, follows_reduction):
        super().__init__()
        self.reduces = reduces
        self.earlier = (FactorizedReduce if follows_reduction else create_projection)(
            channels_in[0], channels
        )
        self.previous = create_projection(channels_in[1], channels)
        self.edges = nn.ModuleList(
            create_ops(channels, 2 if reduces and source < 2 else 1)
            for node in range(2, 6)
            for source in range(node)
        )

    def forward(self, earlier, previous, mixture):
        states, edges = (
            [self.earlier(earlier), self.previous(previous)],
            zip(self.edges, mixture, strict=True),
        )
        for _ in range(4):
            states.append(
                sum(
                    sum(weight * op(state) for op, weight in zip(*next(edges), strict=True))
                    for state in states
                )
            )
        return torch.cat(states[2:], 1)


class Supernet(nn.Module):
    def __init__(self, cell_count, channels, class_count):
        super().__init__()
        stem_conv = nn.Conv2d(3, 3 * channels, 3, padding=1, bias=False)
        self.stem = nn.Sequential(stem_conv, nn.BatchNorm2d(3 * channels))
        self.cells, channels_in = nn.ModuleList(), [3 * channels] * 2
        for index in range(cell_count):
            reduces = index in (cell_count // 3, 2 * cell_count // 3)
            channels *= 2 if reduces else 1
            follows_reduction = index > 0 and self.cells[-1].reduces
            self.cells.append(Cell(channels_in, channels, reduces, follows_reduction))
            channels_in = [channels_in[1], 4 * channels]
        self.head = nn.Linear(4 * channels, class_count)

    def forward(self, images, mixtures):
        """Return the logits. `mixtures` holds one edges x ops matrix of weights per cell."""
        earlier = previous = self.stem(images)
        for cell, mixture in zip(self.cells, mixtures, strict=True):
            earlier, previous = previous, cell(earlier, previous, mixture)
        return self.head(previous.mean(dim=(2, 3)))


class Search:
    """A supernet with its architecture parameters and both optimizers."""

    def __init__(self, cell_count, channels, class_count, device):
        self.supernet = Supernet(cell_count, channels, class_count).to(device)
        self.alphas = (1e-3 * torch.randn(2, 14, 8, device=device)).requires_grad_()
        self.sgd = torch.optim.SGD(self.supernet.parameters(), 0.025, 0.9, weight_decay=3e-4)
        self.adam = torch.optim.Adam([self.alphas], 3e-4, (0.5, 0.999), weight_decay=1e-3)

    def step(self, architecture_batch, weight_batch):
        self.adam.zero_grad()
        self._compute_loss(*architecture_batch).backward()
        self.adam.step()
        self.sgd.zero_grad()
        self._compute_loss(*weight_batch).backward()
        nn.utils.clip_grad_norm_(self.supernet.parameters(), 5)
        self.sgd.step()

    def _compute_loss(self, images, labels):
        mixtures = [self.alphas[int(cell.reduces)].softmax(-1) for cell in self.supernet.cells]
        return functional.cross_entropy(self.supernet(images, mixtures), labels)
