"""`edgenas caption`, from a file of captions to a bundle."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import edgenas
from edgenas import Captioner, EdgenasError
from edgenas.runner import timing
from edgenas.runner.predictors.captioner import Caption
from edgenas.runner.tensorrt import stored_engine
from edgenas.tasks.captioning.attention_svg import render_attention_svg
from edgenas.tasks.captioning.evaluator import CaptioningEvaluator
from edgenas.tasks.captioning.model import Encoder
from edgenas.training import trainer
from tests.support.browser import get_traces, launch_browser, open_page
from tests.support.bundles import run_script
from tests.support.careful_timing import shorten_careful_timing
from tests.support.crashes import get_deterministic_events, match_event, simulate_crash
from tests.support.datasets import COLORS
from tests.support.runs import read_events

pytestmark = pytest.mark.slow

QUICK_TRAINING = {"profile": "cpu", "decoder_size": 32, "quiet": True}
GENOTYPE = {
    "input_size": [16, 16],
    "stem": {"width": 16, "stride": 2},
    "stages": [{"width": 16, "downsample": "stride"}],
}
IMAGE_COUNT = 90


def get_color(image_path):
    return list(COLORS)[int(Path(image_path).stem) % len(COLORS)]


def compute_color_accuracy(results, key="caption"):
    """Return the fraction of `results` whose caption under `key` names the image's color."""
    return np.mean([get_color(result["path"]) in result[key].split() for result in results])


def load_winner_weights(run):
    return safetensors.torch.load_file(run.path / "weights" / run.winner.weights)


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    shorten_careful_timing(monkeypatch)


@pytest.fixture(scope="module")
def captions_path(tmp_path_factory):
    """A file of captions, beside its images. A caption's color depends only on the pixels."""
    directory, rng, lines = tmp_path_factory.mktemp("captions"), np.random.default_rng(0), []
    for image_index in range(IMAGE_COUNT):
        file_name = f"{image_index}.png"
        color = get_color(file_name)
        pixels = np.clip(rng.normal(COLORS[color], 40, (16, 16, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / file_name)
        texts = [f"A square that is {color}.", f"A square that is {color}!", f"All {color} here"]
        texts = texts[: 2 + image_index % 2]
        lines += [f"{file_name}#{index}\t{text}" for index, text in enumerate(texts)]
    (directory / "tokens.txt").write_text("\n".join(lines))
    return directory / "tokens.txt"


@pytest.fixture(scope="module")
def image_directory(captions_path):
    return captions_path.parent


@pytest.fixture(scope="module")
def captioner_run(finished_run, captions_path, tmp_path_factory):
    options = QUICK_TRAINING | {"data": captions_path, "epochs": 40}
    out = tmp_path_factory.mktemp("captioner") / "run"
    return edgenas.train_captioner(finished_run, out=out, **options)


@pytest.fixture(scope="module")
def bundle(captioner_run):
    return edgenas.export(captioner_run, quiet=True)


def test_frozen_encoder_is_unchanged_and_captions_describe_the_image(captioner_run, finished_run):
    weights, source_weights = (
        edgenas.feature_extractor(run).state_dict() for run in (captioner_run, finished_run)
    )
    torch.testing.assert_close(weights, source_weights, rtol=0, atol=0)
    evaluation = edgenas.evaluate_captioner(captioner_run, quiet=True)
    assert compute_color_accuracy(evaluation["captions"], "greedy") == 1
    assert evaluation["bleu"]["beam 3"] == pytest.approx([100] * 4)
    dataset = json.loads((captioner_run.path / "dataset.json").read_text())
    assert [result["path"] for result in evaluation["captions"]] == dataset["test"]["paths"]
    paths = [path for split in ("train", "val", "test") for path in dataset[split]["paths"]]
    assert len(paths) == len(set(paths)) == IMAGE_COUNT


@pytest.mark.parametrize("profile", ["cpu", pytest.param("cuda-torch", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("fine_tune", [True, False])
def test_train_accepts_a_pretrained_encoder(
    tiny_backbones, captions_path, tmp_path, fine_tune, profile
):
    options = QUICK_TRAINING | {"image_size": 64, "epochs": 30, "profile": profile}
    run = edgenas.train_captioner(
        f"timm:{tiny_backbones[0]}",
        data=captions_path,
        fine_tune=fine_tune,
        out=tmp_path,
        **options,
    )
    assert read_events(run, "plan")[0]["plan"]["cuda_graph"] == (profile != "cpu")
    evaluation = edgenas.evaluate_captioner(run, quiet=True)
    assert compute_color_accuracy(evaluation["captions"], "beam 3") > 0.9


def test_train_requires_fine_tuning_for_a_genotype(captions_path, image_directory, tmp_path):
    genotype_path = tmp_path / "encoder.json"
    genotype_path.write_text(json.dumps(GENOTYPE))
    options = QUICK_TRAINING | {"data": captions_path, "out": tmp_path / "run"}
    with pytest.raises(EdgenasError, match=r"nothing to freeze.*--fine-tune"):
        edgenas.train_captioner(genotype_path, **options)
    run = edgenas.train_captioner(genotype_path, fine_tune=True, **options)
    assert compute_color_accuracy(edgenas.caption(run, image_directory)) == 1


def test_train_over_the_latency_budget_leaves_no_run(
    finished_run, captions_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainer.Trainer, "__init__", lambda *_, **__: pytest.fail("trained"))
    options = QUICK_TRAINING | {"data": captions_path, "out": tmp_path / "runs/run"}
    with pytest.raises(EdgenasError, match=r"over the --latency-budget of 0\.001 ms"):
        edgenas.train_captioner(finished_run, latency_budget=0.001, **options)
    assert not list(tmp_path.iterdir())


def test_train_within_the_latency_budget_stores_it_for_export(
    finished_run, captioner_run, captions_path, tmp_path
):
    assert captioner_run.winner.latency is None, "without a budget, only an export is timed"
    options = QUICK_TRAINING | {"data": captions_path, "epochs": 1, "out": tmp_path / "run"}
    run = edgenas.train_captioner(finished_run, latency_budget="500ms", **options)
    assert 0 < run.winner.latency.p50 <= run.state.latency_budget_ms == 500
    with pytest.raises(EdgenasError, match="--latency-budget cannot change"):
        edgenas.train_captioner(run, resume=True, latency_budget=400)
    report = edgenas.export(run, quiet=True).report
    assert (report["latency_budget_ms"], report["meets_budget"]) == (500, True)


def test_train_computes_feature_maps_once_per_frozen_encoder(
    captioner_run, finished_run, captions_path, tmp_path, monkeypatch
):
    batch_sizes, original_forward = [], Encoder.forward

    def record_forward(encoder, images):
        if isinstance(images, torch.Tensor):  # conversion to ONNX passes an fx proxy
            batch_sizes.append(len(images))
        return original_forward(encoder, images)

    monkeypatch.setattr(Encoder, "forward", record_forward)
    options = QUICK_TRAINING | {"data": captions_path, "epochs": 1, "seed": 5}
    edgenas.train_captioner(finished_run, out=tmp_path / "same", **options)
    assert not batch_sizes
    other_id = next(other.id for other in finished_run.candidates if other != finished_run.winner)
    edgenas.train_captioner(finished_run, out=tmp_path / "other", candidate=other_id, **options)
    assert batch_sizes


def test_micro_batches_give_the_same_losses(finished_run, captions_path, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, inputs: inputs)
    losses = {}
    for size in (16, 3):
        profile = tmp_path / f"{size}.toml"
        profile.write_text(f'extends = "cpu"\n[training]\nmicro_batch_size = {size}\namp = "off"')
        options = QUICK_TRAINING | {"profile": profile, "epochs": 3, "out": tmp_path / str(size)}
        run = edgenas.train_captioner(finished_run, data=captions_path, **options)
        assert read_events(run, "plan")[0]["plan"]["micro_batch_size"] == size
        losses[size] = [event["train_loss"] for event in read_events(run, "epoch")]
    assert len(losses[3]) == 3 and losses[3] == pytest.approx(losses[16], rel=1e-3)


@pytest.mark.parametrize("fine_tune", [False, True])
def test_resume_restores_the_best_weights_from_before_the_crash(
    finished_run, captions_path, tmp_path, monkeypatch, fine_tune
):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    # Each run validates after four epochs, and then with the best weights, which are the first.
    bleu_scores, bleu_by_evaluator = iter([50, 9, 8, 7, 50] * 2), {}

    def compute_scripted_bleu(evaluator):
        if evaluator not in bleu_by_evaluator:
            bleu_by_evaluator[evaluator] = [next(bleu_scores)] * 4
        return bleu_by_evaluator[evaluator]

    monkeypatch.setattr(CaptioningEvaluator, "compute_bleu", compute_scripted_bleu)
    encoder_run, crashed = shutil.copytree(finished_run, tmp_path / "encoder"), tmp_path / "crashed"
    options = QUICK_TRAINING | {"data": captions_path, "epochs": 4, "fine_tune": fine_tune}
    expected = edgenas.train_captioner(encoder_run, out=tmp_path / "uninterrupted", **options)
    assert expected.winner.score.loss == read_events(expected, "epoch")[0]["val_loss"]
    with simulate_crash(
        lambda event: match_event("checkpoint")(event) and event["position"]["steps"] == 11
    ):
        edgenas.train_captioner(encoder_run, out=crashed, **options)
    shutil.rmtree(encoder_run)
    with pytest.raises(EdgenasError, match="caption train --resume"):
        edgenas.evaluate_captioner(crashed)
    assert "not trained yet" in edgenas.write_report(crashed).read_text()
    with pytest.raises(EdgenasError, match="--epochs cannot change"):
        edgenas.train_captioner(crashed, resume=True, epochs=5)
    resumed = edgenas.train_captioner(crashed, resume=True, quiet=True)
    assert get_deterministic_events(resumed) == get_deterministic_events(expected)


def test_resume_retrains_damaged_weights_on_moved_images(captioner_run, image_directory, tmp_path):
    run_directory = shutil.copytree(captioner_run, tmp_path / "run")
    (run_directory / "weights" / captioner_run.winner.weights).write_bytes(b"truncated")
    shutil.copytree(image_directory, tmp_path / "moved/nested")
    run = edgenas.train_captioner(run_directory, resume=True, images=tmp_path / "moved", quiet=True)
    torch.testing.assert_close(load_winner_weights(run), load_winner_weights(captioner_run))


def test_bundle_generates_the_captions_of_pytorch_without_torch(
    captioner_run, bundle, image_directory
):
    report = bundle.report
    assert report["pytorch_check"]["same_captions"] == report["test_images"] > 10
    for beam in (1, 2, None):
        results = list(edgenas.caption(bundle, image_directory, beam=beam))
        assert results == [
            expected | {"score": pytest.approx(expected["score"], 1e-4)}
            for expected in edgenas.caption(captioner_run, image_directory, beam=beam)
        ]
    lines = run_script(bundle.path, image_directory, "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == results == list(edgenas.predict(bundle, image_directory))


def test_report_counts_and_times_each_graph(bundle):
    report, graphs = bundle.report, bundle.report["graphs"]
    for name, graph in graphs.items():
        assert edgenas.measure(bundle.path / f"{name}.onnx", profile="cpu")["macs"] == graph["macs"]
    assert sum(graph["params"] for graph in graphs.values()) == report["params"]
    # The longest caption has five words and the end token.
    assert report["steps"] == 6
    assert report["macs"] == graphs["encoder"]["macs"] + 6 * graphs["decoder"]["macs"]
    assert report["latency_ms"]["p50"] > graphs["decoder"]["latency_ms"]["p50"] > 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_engines_are_built_verified_and_rebuilt_for_another_gpu(
    captioner_run, image_directory, tensorrt, tmp_path, monkeypatch, precision
):
    monkeypatch.setattr(timing, "FULL_TIMING_S", 0.02)
    monkeypatch.setattr(stored_engine, "time_calls", lambda call, duration_s: [1.0])
    run_directory = shutil.copytree(captioner_run, tmp_path / "run")
    bundle = edgenas.export(run_directory, trt=True, precision=precision, beam=2, quiet=True)
    assert bundle.report["runtime"] == "tensorrt" and len(tensorrt.list_builds()) == 2
    assert all(graph["gpu"]["compute_ms"] > 0 for graph in bundle.report["graphs"].values())
    assert compute_color_accuracy(edgenas.predict(bundle, image_directory)) == 1
    with pytest.raises(EdgenasError, match=r"over the budget of 0\.001 ms"):
        edgenas.caption(bundle, image_directory, latency_budget=0.001)
    tensorrt.configure(multiprocessors=8)
    tensorrt.inject_faults(None, "wrong")
    with pytest.raises(EdgenasError, match="The engine disagrees with PyTorch"):
        Captioner(bundle)
    assert Captioner(bundle).runtime == Captioner(bundle).runtime == "tensorrt"
    assert len(tensorrt.list_builds()) == 6
    edgenas.export(run_directory, quiet=True)
    assert Captioner(bundle).runtime == "onnxruntime"


def test_caption_writes_one_attention_svg_per_image(bundle, image_directory, tmp_path):
    paths = image_directory / "0.png", shutil.copy(image_directory / "1.png", tmp_path / "0.png")
    results = list(edgenas.caption(bundle, *paths, attention=tmp_path / "attention"))
    assert len({result["attention"] for result in results}) == 2
    for result in results:
        elements = ElementTree.parse(result["attention"]).iterfind(".//{*}text")
        assert [element.text for element in elements][1:] == result["caption"].split()


def test_attention_svg_is_bright_at_the_attended_position(tmp_path):
    attention = np.zeros((1, 2, 3))
    attention[0, 0, 2] = 1
    svg = render_attention_svg(Image.new("RGB", (96, 96), "white"), Caption(["<b>&"], 1, attention))
    (tmp_path / "attention.svg").write_text(svg)
    with launch_browser() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "attention.svg").as_uri())
        assert page.locator("text").last.text_content() == "<b>&"
        page.locator("g > image").screenshot(path=tmp_path / "tile.png")
    brightness = np.asarray(Image.open(tmp_path / "tile.png").convert("L").resize((3, 2)))
    assert brightness[0, 2] > 170 and np.delete(brightness, 2).max() < 110


def test_page_shows_the_bleu_curve_and_the_export(captioner_run, bundle):
    with launch_browser() as browser, open_page(browser, captioner_run.report_path) as page:
        curve = get_traces(page, "bleu4-0")["Validation"]["y"]
        assert curve == [event["val_bleu4"] for event in read_events(captioner_run, "epoch")]
        assert page.inner_text(".tiles .value") == f"{bundle.report['test_bleu'][3]:.1f}"


def test_evaluate_scores_all_of_another_file_and_warns_of_training_images(
    captioner_run, captions_path, capsys
):
    evaluation = edgenas.evaluate_captioner(captioner_run, data=captions_path, beam=1, quiet=True)
    assert evaluation["images"] == IMAGE_COUNT and list(evaluation["bleu"]) == ["greedy"]
    assert "65 of these 90 images have the name of one" in capsys.readouterr().err


def test_invalid_options_and_mismatched_tasks_are_rejected(
    captioner_run, bundle, finished_run, captions_path, image_directory, tmp_path
):
    def train_captioner(encoder, **options):
        edgenas.train_captioner(
            encoder, **{"data": captions_path, "out": tmp_path / "run"} | options
        )

    invalid_calls = {
        "has the task classification": lambda: edgenas.evaluate_captioner(finished_run),
        "is a bundle": lambda: edgenas.evaluate_captioner(bundle),
        "--beam does not apply": lambda: edgenas.export(finished_run, beam=2),
        "--softmax does not apply": lambda: edgenas.export(captioner_run, softmax=True),
        "--max-batch does not apply": lambda: edgenas.export(captioner_run, max_batch=2),
        "fp32 or fp16": lambda: edgenas.export(captioner_run, precision="int8"),
        "--beam.*1": lambda: edgenas.export(captioner_run, beam=0),
        "is for captioning": lambda: edgenas.Classifier(bundle),
        "export --beam 4": lambda: Captioner(bundle, beam=4),
        "--beam must be an integer from 1": lambda: edgenas.caption(
            captioner_run, image_directory, beam=0
        ),
        "--latency-budget applies to a bundle": lambda: edgenas.caption(
            captioner_run, image_directory, latency_budget=5
        ),
        "has 2 graphs": lambda: edgenas.measure(bundle),
        "typo does not exist": lambda: edgenas.train_captioner("typo", resume=True),
        "Name the encoder": lambda: train_captioner(None),
        "names several": lambda: train_captioner("timm"),
        "--data is required": lambda: train_captioner(finished_run, data=None),
        "90 of its 90 images are not under": lambda: train_captioner(
            finished_run, images=bundle.path
        ),
    }
    for message, invalid_call in invalid_calls.items():
        with pytest.raises(EdgenasError, match=message):
            invalid_call()
    assert not (tmp_path / "run").exists()
