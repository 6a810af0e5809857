"""Fine-tune a timm model with a standard recipe, as the baseline for a search.

It trains on all of DATA/train, decoded in advance, with AdamW, a cosine schedule, crops and
mirroring, and in bfloat16 if the CPU supports it.
"""

import argparse
import itertools
import json
import math
import time
from pathlib import Path

import timm
import torch
from torch.nn import functional
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

BATCH_SIZE, PEAK_LEARNING_RATE, WARMUP_STEP_COUNT = 32, 1e-3, 30
TIMED_STEPS = range(10, 60)


def read_images(directory: Path) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Return the decoded images and their labels."""
    dataset = ImageFolder(directory, v2.PILToTensor())
    return [image for image, _ in dataset], torch.tensor(dataset.targets)


def fine_tune_model(
    data: Path, name: str, side: int, output_stem: Path, epochs: int | None, seconds: float | None
) -> dict:
    """Train for `epochs`, or else for the steps that fit in `seconds`.

    Writes the model to `output_stem`.onnx, and the returned report to `output_stem`.json.
    """
    torch.manual_seed(0)
    images, labels = read_images(data / "train")
    model = timm.create_model(name, pretrained=True, num_classes=int(labels.max()) + 1)
    model.to(memory_format=torch.channels_last)
    config = model.pretrained_cfg
    normalize = v2.Compose(
        [v2.ToDtype(torch.float32, scale=True), v2.Normalize(config["mean"], config["std"])]
    )
    augment = v2.Compose([v2.RandomResizedCrop(side, scale=(0.5, 1)), v2.RandomHorizontalFlip()])
    optimizer = torch.optim.AdamW(
        model.parameters(), PEAK_LEARNING_RATE, weight_decay=0.05, fused=True
    )
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    steps_per_epoch = len(images) // BATCH_SIZE
    step_count, start_s = epochs * steps_per_epoch if epochs else math.inf, time.monotonic()
    batches = itertools.chain.from_iterable(
        torch.randperm(len(images)).split(BATCH_SIZE)[:steps_per_epoch] for _ in itertools.count()
    )
    for step, indices in enumerate(batches):
        # The step count is fixed early, so that a later slowdown does not shorten the training.
        if step == TIMED_STEPS.start:
            timing_start_s = time.monotonic()
        elif step == TIMED_STEPS.stop and seconds is not None:
            step_count = round(seconds * len(TIMED_STEPS) / (time.monotonic() - timing_start_s))
            print(f"{side} px: {step_count / steps_per_epoch:.0f} epochs", flush=True)
        if step >= step_count:
            break
        decay_factor = math.cos(math.pi / 2 * step / step_count) ** 2
        lr_factor = min((step + 1) / WARMUP_STEP_COUNT, decay_factor)
        optimizer.param_groups[0]["lr"] = PEAK_LEARNING_RATE * lr_factor
        pixels = normalize(torch.stack([augment(images[index]) for index in indices]))
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
            logits = model(pixels.contiguous(memory_format=torch.channels_last))
            loss = functional.cross_entropy(logits, labels[indices], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    elapsed_s = time.monotonic() - start_s

    images, labels = read_images(data / "test")
    pixels = normalize(torch.stack([v2.Resize((side, side))(image) for image in images]))
    with torch.no_grad():
        predictions = torch.cat([model.eval()(batch).argmax(dim=1) for batch in pixels.split(64)])
    torch.onnx.export(model, (pixels[:1],), f"{output_stem}.onnx", opset_version=17, dynamo=False)
    report = {
        "side": side,
        "epochs": step_count / steps_per_epoch,
        "seconds": seconds or elapsed_s,
        "test_accuracy": (predictions == labels).float().mean().item(),
    }
    Path(f"{output_stem}.json").write_text(json.dumps(report))
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_stem", type=Path, help="the output path, without a suffix")
    parser.add_argument("--name", default="mobilenetv3_small_100")
    parser.add_argument("--side", type=int, default=224)
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--epochs", type=int)
    length.add_argument("--seconds", type=float)
    print(fine_tune_model(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
