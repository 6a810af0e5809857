import gc
import itertools
import weakref
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

from edgenas.core.records import Schedule
from edgenas.training import trainer
from edgenas.training.recipes import Recipe
from edgenas.training.step.plan import PlanRules
from edgenas.training.trainer import Trainer, TrainingCallbacks
from tests.support.networks import DEVICES, build_classifier
from tests.support.training import (
    SMALL_ARCHITECTURE,
    create_classification_module,
    create_examples,
    create_gradient_examples,
    create_resources,
)


def create_disk_examples(count, seed, differ_in_size):
    """Return two classes of disk: small and large, or else dim and bright."""
    labels, rng = np.arange(count) % 2, np.random.default_rng(seed)
    radii, levels = (2.8 + 1.3 * labels, 200) if differ_in_size else (4, 110 + 110 * labels)
    is_inside = np.hypot(*np.mgrid[-5.5:6, -5.5:6])[..., None] < np.reshape(radii, (-1, 1, 1, 1))
    noise = rng.integers(30, size=(count, 12, 12, 3))
    pixels = is_inside * np.reshape(levels, (-1, 1, 1, 1)) + noise
    return create_examples(pixels.astype(np.uint8), labels)


def create_module(generate_examples=create_gradient_examples):
    network, train_examples = build_classifier(SMALL_ARCHITECTURE, 2), generate_examples(256, 0)
    Recipe().initialize(network, train_examples)
    return create_classification_module(network, train_examples, generate_examples(100, 1))


def run_training(
    module=None, rules=None, checkpoint=None, callbacks=None, get_time_s=None, **schedule
):
    """Return the TrainerResult and the epoch reports."""
    reports = []
    result = Trainer(
        module or create_module(),
        Schedule(batch_size=32, **schedule),
        create_resources(rules),
        TrainingCallbacks(on_epoch=reports.append, **(callbacks or {})),
        checkpoint,
        get_time_s=get_time_s,
    ).run()
    return result, reports


def script_metric(module, metric_values):
    """Make validations report `metric_values`. Returns a list of the weights at each one."""
    validate, values, snapshots = module.validate, iter(metric_values), []

    def validate_with_scripted_metric(*args, **kwargs):
        snapshots.append(module.workload.model.dump_weights())
        return validate(*args, **kwargs)._replace(metric_value=next(values))

    module.validate = validate_with_scripted_metric
    return snapshots


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "expected_mirror"), [(1, True), (2, False)])
def test_trainer_mirrors_only_if_labels_are_preserved(axis, expected_mirror):
    module = create_module(partial(create_gradient_examples, axis=axis))
    result, reports = run_training(module, epochs=10, test_transforms=True)
    assert reports[-1].mirror == expected_mirror
    assert result.validation.evaluator.compute_accuracy() > 0.98
    assert [report.epoch for report in reports] == list(range(1, 11))
    assert reports[-1].task_fields == {"val_accuracy": result.validation.metric_value}


@pytest.mark.slow
@pytest.mark.parametrize(("differ_in_size", "expected_zoom"), [(False, 0.3), (True, 0)])
def test_trainer_zooms_only_if_labels_are_preserved(differ_in_size, expected_zoom):
    module = create_module(partial(create_disk_examples, differ_in_size=differ_in_size))
    module.recipe.zoom = 0.3
    result, reports = run_training(module, epochs=20, test_transforms=True)
    assert (reports[-1].zoom, result.validation.evaluator.compute_error()) == (expected_zoom, 0)


def test_trainer_skips_transform_tests_that_the_module_lacks():
    module = create_module()
    module.can_test_transforms = False
    snapshots = script_metric(module, itertools.repeat(1.0))
    _, reports = run_training(module, epochs=2, test_transforms=True)
    assert len(snapshots) == len(reports) == 2 and not reports[-1].mirror


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_trainer_learns_with_amp_micro_batches_and_checkpointing(device):
    rules = PlanRules(device=device, amp="bf16", max_micro_batch_size=16, checkpointing=True)
    result, _ = run_training(rules=rules, epochs=3)
    assert result.validation.evaluator.compute_accuracy() > 0.95


@pytest.mark.cuda
@pytest.mark.parametrize("amp", ["off", "bf16", "fp16"])
def test_trainer_learns_in_a_cuda_graph(amp):
    result, _ = run_training(rules=PlanRules(device="cuda", amp=amp, cuda_graphs=True), epochs=5)
    assert result.validation.evaluator.compute_accuracy() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("amp", ["off", "fp16"])
def test_trainer_resumes_exactly_from_any_checkpoint(monkeypatch, amp):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    checkpoints, options = [], {"epochs": 3, "test_transforms": True, "rules": PlanRules(amp=amp)}
    _, reports = run_training(callbacks={"on_checkpoint": checkpoints.append}, **options)
    for checkpoint in checkpoints[2::5]:
        later_checkpoints = []
        callbacks = {"on_checkpoint": later_checkpoints.append}
        _, later_reports = run_training(checkpoint=checkpoint, callbacks=callbacks, **options)
        assert later_reports == reports[-len(later_reports) :]
        assert not later_checkpoints or later_checkpoints[-1].tensors == checkpoints[-1].tensors


@pytest.mark.parametrize(
    ("epochs", "fill_time", "expected_epochs"), [(100, False, 2), (1, False, 1), (1, True, 2)]
)
def test_trainer_stops_at_the_time_limit(epochs, fill_time, expected_epochs):
    get_time_s = itertools.count().__next__
    result, _ = run_training(get_time_s=get_time_s, epochs=epochs, seconds=17, fill_time=fill_time)
    assert result.epochs == expected_epochs


@pytest.mark.parametrize(("restores_best_weights", "expected_index"), [(True, 1), (False, 2)])
def test_trainer_ends_with_the_best_weights_on_request(restores_best_weights, expected_index):
    module = create_module()
    module.restores_best_weights = restores_best_weights
    snapshots = script_metric(module, [0.5, 0.9, 0.7, 0.9])
    result, reports = run_training(module, epochs=3)
    assert module.workload.model.dump_weights() == snapshots[expected_index]
    assert result.validation.loss == reports[expected_index].val_loss


def test_trainer_resumes_with_the_best_weights_of_the_checkpoint(monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    module, resumed_module, checkpoints = create_module(), create_module(), []
    module.restores_best_weights = resumed_module.restores_best_weights = True
    snapshots = script_metric(module, [0.9, 0.5, 0.9])
    run_training(module, epochs=2, callbacks={"on_checkpoint": checkpoints.append})
    names = safetensors.torch.load(checkpoints[-1].tensors).keys()
    # Stored checkpoints have these names.
    assert {"model/merit", "model/now.head.2.bias", "model/best.head.2.bias"} <= names
    script_metric(resumed_module, [0.5, 0.9])
    run_training(resumed_module, epochs=2, checkpoint=checkpoints[-1])
    assert resumed_module.workload.model.dump_weights() == snapshots[0]


@pytest.mark.parametrize("is_resident", [True, False])
def test_trainer_reports_image_residency_with_the_first_plan(is_resident):
    resources, plans = create_resources(), []
    if not is_resident:
        resources.loader.keep_resident = lambda examples, max_bytes: None
    callbacks = TrainingCallbacks(on_plan=plans.append)
    Trainer(create_module(), Schedule(epochs=1, batch_size=32), resources, callbacks)
    (fields,) = (plan.model_dump() for plan in plans)
    assert fields.keys() == {"plan", "reason", "batch_size", "predicted_bytes", "resident_images"}
    assert (fields["reason"], fields["resident_images"]) == ("start", is_resident)


def test_trainer_rejects_a_parameter_without_an_optimizer():
    module = create_module()
    create_optimizers = module.create_optimizers
    module.create_optimizers = lambda *args: create_optimizers(*args)[:1]
    with pytest.raises(ValueError, match=r"in no optimizer: .*head\.2\.weight"):
        run_training(module, epochs=1)


def test_trainer_reports_divergence_as_no_validation():
    module = create_module()
    torch.nn.init.constant_(module.workload.model.head[-1].bias, torch.nan)
    assert run_training(module, epochs=1)[0].validation is None


@pytest.mark.slow
def test_trainer_frees_its_tensors_without_the_garbage_collector():
    run_training(epochs=1)  # torch's lazy imports retain their callers' frames
    gc.disable()
    try:
        module = create_module()
        weight = weakref.ref(next(module.workload.model.parameters()))
        run_training(module, epochs=1, rules=PlanRules(checkpointing=True))
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_trainer_is_deterministic_and_preserves_the_global_random_state():
    state = torch.get_rng_state()
    first, second = (run_training(epochs=1, seed=5)[0].validation.loss for _ in range(2))
    assert first == second
    assert torch.equal(state, torch.get_rng_state())
