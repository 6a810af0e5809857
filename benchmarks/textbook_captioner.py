"""Train Show, Attend and Tell with its usual settings, as the captioning baseline.

The settings are layer sizes of 512, Adam at 4e-4, and batches of 32 captions that shrink as the
captions end. Like edgenas, the baseline trains on cached features. It takes the encoder, the splits
and the vocabulary of an `edgenas caption train` run, and prints the test BLEU of the epoch with the
best validation BLEU-4.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import edgenas
from edgenas.runner.images import preprocess_image, to_model_input
from edgenas.runner.predictors.beam_search import Decoding, beam_search
from edgenas.tasks.captioning.bleu import compute_corpus_bleu
from edgenas.tasks.captioning.vocabulary import PADDING, encode_captions

HIDDEN_SIZE, BATCH_SIZE, ENCODER_BATCH_SIZE, MAX_WORDS = 512, 32, 16, 40


class Decoder(nn.Module):
    """An LSTM with gated additive attention."""

    def __init__(self, channels, word_count):
        super().__init__()
        self.initial_hidden = nn.Linear(channels, HIDDEN_SIZE)
        self.initial_cell = nn.Linear(channels, HIDDEN_SIZE)
        self.key, self.query = nn.Linear(channels, HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.score, self.gate = nn.Linear(HIDDEN_SIZE, 1), nn.Linear(HIDDEN_SIZE, channels)
        self.embedding = nn.Embedding(word_count, HIDDEN_SIZE)
        self.lstm = nn.LSTMCell(HIDDEN_SIZE + channels, HIDDEN_SIZE)
        output = nn.Linear(HIDDEN_SIZE, word_count)
        self.classifier = nn.Sequential(nn.Dropout(0.5), output)
        for weight in (self.embedding.weight, output.weight):
            nn.init.uniform_(weight, -0.1, 0.1)

    def create_initial_state(self, features):
        """Return the arguments of `forward` that follow the words."""
        mean = features.mean(dim=1)
        return self.initial_hidden(mean), self.initial_cell(mean), features, self.key(features)

    def forward(self, word_ids, hidden, cell, features, keys):
        attention = self.score((keys + self.query(hidden)[:, None]).relu()).softmax(dim=1)
        context = self.gate(hidden).sigmoid() * (attention * features).sum(dim=1)
        hidden, cell = self.lstm(torch.cat([self.embedding(word_ids), context], 1), (hidden, cell))
        return self.classifier(hidden).log_softmax(dim=1), attention[..., 0], hidden, cell


def compute_loss(decoder, features, targets):
    """Return the cross-entropy per word, plus the doubly stochastic attention penalty."""
    order = (targets != PADDING).sum(dim=1).argsort(descending=True)
    state = decoder.create_initial_state(features[order])
    word_ids = torch.zeros(len(order), dtype=torch.long)
    total_loss, coverage = torch.zeros(()), torch.zeros(features.shape[:2])
    for target_ids in targets[order].T:
        if not (active_count := int((target_ids != PADDING).sum())):
            break
        state = [tensor[:active_count] for tensor in state]
        log_probabilities, attention, *state[:2] = decoder(word_ids[:active_count], *state)
        total_loss += nn.functional.nll_loss(
            log_probabilities, target_ids[:active_count], reduction="sum"
        )
        coverage = coverage + nn.functional.pad(attention, (0, 0, 0, len(order) - active_count))
        word_ids = target_ids
    return total_loss / (targets != PADDING).sum() + (1 - coverage).square().mean()


@torch.no_grad()
def compute_bleu(decoder, split, vocabulary, beam_width):
    """Return BLEU-1 to BLEU-4 on `split`, a result of `encode_split`."""
    features, references = split
    hidden, cell, *encoder_outputs = decoder.eval().create_initial_state(features)
    encoder_outputs = [tensor.repeat_interleave(beam_width, dim=0) for tensor in encoder_outputs]

    def run_step(*inputs):
        outputs = decoder(*map(torch.from_numpy, inputs), *encoder_outputs)
        return [output.numpy() for output in outputs]

    decoding = Decoding(run_step, hidden.numpy(), cell.numpy())
    captions = [
        " ".join(vocabulary[word_id] for word_id in hypothesis.word_ids)
        for hypothesis in beam_search(decoding, beam_width, MAX_WORDS)
    ]
    return compute_corpus_bleu(captions, references)


@torch.no_grad()
def encode_split(encoder, dataset, name):
    """Return the split's features, as images x positions x channels, and each image's captions."""
    paths, feature_maps = dataset[name]["paths"], []
    for start in range(0, len(paths), ENCODER_BATCH_SIZE):
        pixels = [
            preprocess_image(f"{dataset['root']}/{path}", encoder.input_size)[0]
            for path in paths[start : start + ENCODER_BATCH_SIZE]
        ]
        feature_maps.append(encoder(torch.from_numpy(to_model_input(np.stack(pixels)))))
    features = torch.cat(feature_maps).flatten(2).transpose(1, 2)
    return features, [dataset["captions"][path] for path in paths]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    arguments, start_s = parser.parse_args(), time.monotonic()
    torch.manual_seed(0)
    dataset = json.loads((arguments.run / "dataset.json").read_text())
    start_event = edgenas.open_run(arguments.run).state.start
    assert start_event is not None
    vocabulary, encoder = start_event.task["words"], edgenas.feature_extractor(arguments.run)
    (features, captions_by_image), val_split, test_split = (
        encode_split(encoder, dataset, name) for name in ("train", "val", "test")
    )
    image_indices = torch.tensor(
        [index for index, captions in enumerate(captions_by_image) for _ in captions]
    )
    all_captions = [caption for captions in captions_by_image for caption in captions]
    targets = torch.from_numpy(encode_captions(all_captions, vocabulary, MAX_WORDS)).long()
    decoder = Decoder(features.shape[2], len(vocabulary))
    adam = torch.optim.Adam(decoder.parameters(), 4e-4, fused=True)
    history: list[tuple[int, float]] = []
    for _ in range(arguments.epochs):
        for batch in torch.randperm(len(image_indices)).split(BATCH_SIZE):
            adam.zero_grad()
            compute_loss(decoder.train(), features[image_indices[batch]], targets[batch]).backward()
            nn.utils.clip_grad_value_(decoder.parameters(), 5)
            adam.step()
        val_bleu4 = compute_bleu(decoder, val_split, vocabulary, 1)[-1]
        if all(val_bleu4 > previous_bleu4 for _, previous_bleu4 in history):
            best_decoder = copy.deepcopy(decoder)
        history.append((round(time.monotonic() - start_s), round(val_bleu4, 1)))
    bleu = {
        "greedy": compute_bleu(best_decoder, test_split, vocabulary, 1),
        "beam 3": compute_bleu(best_decoder, test_split, vocabulary, 3),
    }
    print(json.dumps({"seconds": history[-1][0], "bleu": bleu, "val_bleu4_by_time": history}))


if __name__ == "__main__":
    main()
