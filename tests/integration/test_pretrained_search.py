"""Searching, fine-tuning and exporting sub-networks of pretrained backbones."""

import json

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from torch.nn import functional

import edgenas
from edgenas import EdgenasError
from edgenas.core.records import Schedule
from edgenas.spaces.pretrained.backbones import plan_backbone
from edgenas.spaces.pretrained.space import PretrainedSpace
from edgenas.spaces.registry import parse_architecture
from edgenas.tasks.classification.distillation import SoftTargets, compute_distillation_loss
from edgenas.training.recipes import FineTuningRecipe
from edgenas.training.step.plan import PlanRules
from edgenas.training.trainer import Trainer, TrainingCallbacks
from edgenas.workflows.search import driver, space_selection
from tests.support.crashes import get_deterministic_events, match_event, simulate_crash
from tests.support.datasets import write_class_images
from tests.support.latency import estimate_latency_from_macs, simulate_device
from tests.support.networks import DEVICES, EVERY_LAYER, build_classifier
from tests.support.runs import QUICK_SEARCH, read_events
from tests.support.training import create_classification_module, create_examples, create_resources


@pytest.fixture(scope="module")
def photo_dataset(tmp_path_factory):
    return write_class_images(tmp_path_factory.mktemp("data") / "photo_dataset", 24, (36, 48))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_fitted_head_is_accurate_and_soft_targets_override_labels(tiny_backbones, device):
    rng = np.random.default_rng(0)
    labels = np.arange(64) % 2
    pixels = rng.integers(100, size=(64, 32, 32, 3)) + 100 * labels.reshape(-1, 1, 1, 1)
    examples = create_examples(pixels.astype(np.uint8), labels)
    space = PretrainedSpace([plan_backbone(tiny_backbones[1])], [(32, 32)], 8)
    resources = create_resources(PlanRules(device=device, cuda_graphs=device == "cuda"))

    def train_and_get_error(epochs, soft_targets=()):
        network = build_classifier(space.get_architecture(space.list_seed_genotypes()[0][0]), 2)
        FineTuningRecipe().initialize(network, examples)
        module = create_classification_module(
            network, examples, examples, soft_targets=soft_targets
        )
        schedule = Schedule(epochs=epochs, batch_size=16)
        validation = Trainer(module, schedule, resources, TrainingCallbacks()).run().validation
        return validation.evaluator.compute_score(validation.loss, epochs).error

    assert train_and_get_error(0.01) < 0.05
    inverted_targets = SoftTargets(1 - labels[:, None], np.ones((64, 1), np.float32))
    assert train_and_get_error(15, inverted_targets) > 0.9


def test_distillation_gradient_matches_kl_divergence():
    outputs, teacher = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    outputs.requires_grad_()
    logits, classes = teacher.topk(5)
    actual_loss = compute_distillation_loss(
        torch.zeros(6), outputs, classes, (logits / 2).softmax(dim=1)
    ).sum()
    reference_loss = functional.kl_div(
        (outputs / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="sum"
    )
    gradients = [
        torch.autograd.grad(loss, outputs) for loss in (actual_loss, 0.7 * 4 * reference_loss)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("timm:", "does not name a timm model"),
        ("resnet18", "timm:NAME"),
        ("timm:resnet81", "Did you mean resnet18"),
        ("timm:test_vit", "is a VisionTransformer.*ResNet.*MobileNetV3.*MobileNetV4.*EfficientNet"),
        ("timm:resnetblur18", "has a BlurPool2d layer"),
        ("timm:test_resnet=/no/such.pth", "Cannot read the weights"),
        ("timm:resnet34", r"model\.safetensors here.*timm:resnet34=FILE.*--space edge"),
    ],
)
def test_unavailable_backbone_is_reported_and_leaves_no_run(
    space, message, photo_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(EdgenasError, match=message):
        edgenas.search(data=photo_dataset, space=space, out=tmp_path / "run", **QUICK_SEARCH)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_genotype_file_that_mismatches_its_backbone_is_rejected(
    tiny_backbones, photo_dataset, tmp_path
):
    with pytest.raises(EdgenasError, match="block 1 do not match"):
        parse_architecture(EVERY_LAYER | {"stages": EVERY_LAYER["stages"][1:]})
    (tmp_path / "g.json").write_text(json.dumps(EVERY_LAYER | {"backbone": tiny_backbones[0]}))
    with pytest.raises(EdgenasError, match="does not match any block of its backbone"):
        edgenas.train(tmp_path / "g.json", data=photo_dataset, profile="cpu", out=tmp_path / "run")
    with pytest.raises(EdgenasError, match="--preset trains from scratch"):
        edgenas.train(tmp_path / "g.json", preset="darts-cifar10", out=tmp_path / "run")


@pytest.mark.slow
def test_search_of_two_backbones_resumes_and_exports(
    tiny_backbones, photo_dataset, tmp_path, monkeypatch
):
    simulate_device(monkeypatch, estimate_latency_from_macs)
    options = QUICK_SEARCH | {"space": f"timm:{','.join(tiny_backbones)}", "latency_budget": 8}
    options |= {"data": photo_dataset, "evaluations": 4, "epochs": 1, "final_epochs": 6}
    run = edgenas.search(out=tmp_path / "run", **options)
    by_id = {candidate.id: candidate for candidate in run.candidates}
    (baseline,), (teacher,), (trained,) = (
        read_events(run, kind) for kind in ("baseline", "teacher", "trained")
    )
    assert not by_id[baseline["id"]].architecture["changes"]
    assert run.winner.latency.p50 <= 8 >= by_id[baseline["id"]].latency.p50
    assert by_id[teacher["id"]].latency.p50 > 8
    assert trained["teacher"] == by_id[teacher["id"]].weights

    with simulate_crash(match_event("teaching")):
        edgenas.search(out=tmp_path / "stopped", **options)
    with simulate_crash(match_event("teacher")):
        edgenas.search(resume=tmp_path / "stopped", quiet=True)
    assert get_deterministic_events(
        edgenas.search(resume=tmp_path / "stopped", quiet=True)
    ) == get_deterministic_events(run)

    for candidate in (run.winner, by_id[teacher["id"]]):
        (tmp_path / "stopped/weights" / candidate.weights).write_bytes(b"")
    assert edgenas.search(resume=tmp_path / "stopped", quiet=True).candidates == run.candidates

    monkeypatch.setattr(timm, "create_model", None)  # a run needs neither timm nor the weights
    for precision in ("fp32", "fp16", "int8"):
        bundle = edgenas.export(run.path, precision=precision, quiet=True)
        assert bundle.report["test_accuracy"] > 0.8
    assert bundle.report["baseline"]["candidate"] == baseline["id"]
    assert "Baseline" in (bundle.path / "report.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("side", "budget_ms", "max_image_count", "space", "reason"),
    [
        (32, None, 100, "edge", "32x32 are too small"),
        (64, 0.5, 100, "edge", "takes 1 ms, over the budget"),
        (64, 2, 10, "edge", "enough to learn from scratch"),
        (64, 2, 100, "timm:", "the budget allows them"),
    ],
)
def test_auto_space_records_its_reason(
    tiny_backbones, tmp_path, monkeypatch, side, budget_ms, max_image_count, space, reason
):
    simulate_device(monkeypatch, lambda model, careful: 1 if len(model.graph.node) > 30 else 0.1)
    monkeypatch.setattr(space_selection, "_MAX_PRETRAINED_IMAGES", max_image_count)
    for module in (space_selection, driver):
        monkeypatch.setattr(module, "parse_backbone_names", lambda name: tiny_backbones[:1])
    data, out = write_class_images(tmp_path / "data", 8, (side, side)), tmp_path / "run"
    with simulate_crash(match_event("stage")):
        edgenas.search(data=data, latency_budget=budget_ms, out=out, **QUICK_SEARCH)
    (start,) = read_events(out, "start")
    assert start["space"].startswith(space) and reason in start["space_reason"]
