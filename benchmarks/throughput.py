"""Compare edgenas's training throughput on a small network with that of a stock PyTorch loop.

Usage: python benchmarks/throughput.py CIFAR10_DIRECTORY

The stock loop has its images decoded in memory, as torchvision's CIFAR10 does. It crops, mirrors
and normalizes them with torchvision's transforms, and uses SGD, which costs less than Muon.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from PIL import Image
from quality import PLAIN_NETWORKS
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from trials import Trial

IMAGE_COUNT, BATCH_SIZE, ROUND_COUNT = 20_480, 256, 5
ARCHITECTURE = PLAIN_NETWORKS["Plain 2"]
# The same network for the stock loop: each convolution's width and stride, and whether it pools.
STOCK_LAYERS = [(24, 2, False), (32, 1, True), (48, 1, True), (64, 1, False), (64, 1, False)]


class InMemoryDataset(Dataset):
    """The first IMAGE_COUNT examples, augmented with torchvision."""

    def __init__(self, examples):
        self._pixels = examples.pixels[examples.rows[:IMAGE_COUNT]]
        self._labels = examples.labels[:IMAGE_COUNT]
        self._transform = transforms.Compose([
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.25] * 3),
        ])  # fmt: skip

    def __len__(self):
        return len(self._labels)

    def __getitem__(self, index):
        return self._transform(Image.fromarray(self._pixels[index])), self._labels[index]


def build_stock_network(class_count):
    layers, channels = list[nn.Module](), 3
    for width, stride, has_pooling in STOCK_LAYERS:
        conv = nn.Conv2d(channels, width, 3, stride, 1, bias=False)
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        if has_pooling:
            layers.append(nn.MaxPool2d(2))
        channels = width
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, class_count)
    )


def run_stock_loop(dataset, class_count, worker_count, is_tuned):
    """Train for one epoch. With `is_tuned`, use bfloat16 and the channels-last layout."""
    layout = torch.channels_last if is_tuned else torch.contiguous_format
    network = build_stock_network(class_count).to(memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    for pixels, labels in DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=worker_count):
        with torch.autocast("cpu", enabled=is_tuned):
            logits = network(pixels.contiguous(memory_format=layout))
            loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    trial = Trial(parser.parse_args().data)
    dataset = InMemoryDataset(trial.images.get_train_examples((32, 32)))
    stock_loop = partial(run_stock_loop, dataset, trial.task.spec.class_count)
    network, epochs = trial.create_network(ARCHITECTURE, 0), IMAGE_COUNT / trial.images.train_count
    edgenas_name = "edgenas, with its planning and a validation"
    loops = {edgenas_name: partial(trial.train_network, network, epochs, BATCH_SIZE)}
    for worker_count in (0, 1, 2):
        loops[f"Stock, {worker_count} workers"] = partial(stock_loop, worker_count, is_tuned=False)
    if trial.rules.amp != "off":
        loops["Stock, with bf16 and channels-last"] = partial(stock_loop, 0, is_tuned=True)
    rates_by_loop: dict[str, list[float]] = {name: [] for name in loops}
    for _ in range(ROUND_COUNT):
        for name, loop in loops.items():
            start_s = time.perf_counter()
            loop()
            rates_by_loop[name].append(IMAGE_COUNT / (time.perf_counter() - start_s))
    edgenas_rate = np.median(rates_by_loop[edgenas_name])
    print("| Loop | Images per second | edgenas's speed-up |")
    for name, rates in rates_by_loop.items():
        rate_text = f"{np.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"| {name} | {rate_text} | {edgenas_rate / np.median(rates):.2f}x |")


if __name__ == "__main__":
    main()
