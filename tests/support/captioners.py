"""A small captioner, and a reference decoder that processes one caption at a time."""

import torch
from torch import nn

from edgenas.runner.predictors.beam_search import END
from edgenas.tasks.captioning.model import CaptionNetwork
from edgenas.tasks.captioning.spec import CaptioningSpec

DECODER_SIZE = 16
CAPTIONING_SPEC = CaptioningSpec(
    words=["<end>", "<unknown>", *"abc"],
    max_words=4,
    captions_per_image=2,
    decoder_size=DECODER_SIZE,
    fine_tune=False,
)
LARGE_MAP_ARCHITECTURE = {"input_size": [15, 31], "stem": {"width": 8}, "stages": [{"width": 8}]}


@torch.no_grad()
def encode_random_images(architecture=LARGE_MAP_ARCHITECTURE, image_count=3, seed=0):
    """Return a random captioner, its encoder outputs for random images, and those images."""
    network = CaptionNetwork(architecture, CAPTIONING_SPEC, seed).eval()
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(image_count, 3, *network.input_size, generator=generator)
    for parameter in (*network.head.parameters(), *network.decoder.parameters()):
        parameter.mul_(3)  # so that the outputs depend strongly on the images and the words
    return network, network(images), images


@torch.no_grad()
def run_reference_decoder(decoder, encoder_outputs, image_index, tokens):
    """Return the teacher-forced logits and attention for each of `tokens`."""
    features, keys, hidden, cell = (tensor[image_index] for tensor in encoder_outputs)
    steps = []
    for word in [END, *tokens[:-1]]:
        logits, attention, hidden, cell = _run_reference_step(
            decoder, word, hidden, cell, features, keys
        )
        steps.append((logits, attention))
    return map(torch.stack, zip(*steps, strict=True))


def _run_reference_step(decoder, word, hidden, cell, features, keys):
    """Apply the paper's formulas, with torch's own LSTM cell."""
    sizes = [DECODER_SIZE, DECODER_SIZE, 4 * DECODER_SIZE]
    query, gate, recurrent = decoder.from_hidden.weight.split(sizes)
    query_bias, gate_bias, recurrent_bias = decoder.from_hidden.bias.split(sizes)
    lstm = nn.LSTMCell(2 * DECODER_SIZE, DECODER_SIZE)
    lstm.weight_ih.data = torch.cat([decoder.from_word.weight, decoder.from_context.weight], 1)
    lstm.weight_hh.data, lstm.bias_hh.data = recurrent, recurrent_bias
    lstm.bias_ih.data = decoder.from_word.bias
    scores = [decoder.relevance[:, 0] @ (key + query @ hidden + query_bias).relu() for key in keys]
    attention = torch.stack(scores).softmax(0)
    context = (gate @ hidden + gate_bias).sigmoid() * (attention[:, None] * features).sum(0)
    hidden, cell = lstm(torch.cat([decoder.embed[0].weight[word], context]), (hidden, cell))
    return decoder.predict[1](hidden + context), attention, hidden, cell
