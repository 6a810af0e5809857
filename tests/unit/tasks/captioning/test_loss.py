import numpy as np
import pytest
import torch
from torch.nn import functional

from edgenas.tasks.captioning.loss import compute_caption_losses
from edgenas.tasks.captioning.vocabulary import PADDING
from tests.support.captioners import encode_random_images, run_reference_decoder
from tests.support.networks import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_caption_losses_match_the_reference_decoder(device):
    network, outputs, _ = encode_random_images()
    captions = [[[2, 0], [3, 4, 1, 2]], [[4, 4, 0], [0]], [[2, 3, 4, 0], [3, 0]]]
    losses, penalties = [], []
    for image_index, image_captions in enumerate(captions):
        for tokens in image_captions:
            logits, attention = run_reference_decoder(network.decoder, outputs, image_index, tokens)
            losses += functional.cross_entropy(
                logits, torch.tensor(tokens), reduction="none", label_smoothing=0.1
            ).tolist()
            penalties.append((1 - attention.sum(0)).square().mean())
    padded = torch.tensor([[(row + [PADDING] * 4)[:4] for row in group] for group in captions])
    outputs = [tensor.to(device) for tensor in outputs]
    loss, penalty = compute_caption_losses(
        network.decoder.to(device), outputs, padded.to(device), label_smoothing=0.1
    )
    assert loss.item() == pytest.approx(sum(losses), rel=1e-4)
    assert penalty.item() == pytest.approx(np.mean(penalties), rel=1e-4)
