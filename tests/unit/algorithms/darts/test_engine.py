import itertools

import pytest

from edgenas.algorithms.darts.engine import SupernetSearch
from edgenas.algorithms.darts.records import SupernetSearchSetup
from edgenas.runs.events import parse_event
from edgenas.training.checkpoint import Checkpoint
from edgenas.training.trainer import TrainingCallbacks
from tests.support.supernets import INPUT_SIZE, TASK, create_config, create_random_setup
from tests.support.training import create_resources


def create_search_setup(algorithm, seconds=None):
    config = create_config(algorithm, epochs=3, cells=1, channels=2, nodes=2, batch_size=4)
    return SupernetSearchSetup(config=config, input_size=INPUT_SIZE, seconds=seconds)


def run_search(setup, **options):
    """Return the result, the epoch events and the checkpoints."""
    events, checkpoints = [], []
    callbacks = TrainingCallbacks(on_epoch=events.append, on_checkpoint=checkpoints.append)
    search = SupernetSearch(
        setup, TASK, create_random_setup(16), create_resources(), callbacks, **options
    )
    return search.run(), events, checkpoints


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["xnas", "ecopronas"])
def test_search_resumes_exactly_and_repeats_its_last_event(algorithm):
    setup = create_search_setup(algorithm)
    result, events, checkpoints = run_search(setup)
    assert [(event.epoch, event.steps) for event in events] == [(1, 2), (2, 2), (3, 2)]
    assert events[0].task_fields.keys() == {"val_accuracy"}
    assert parse_event(events[0].to_json()).to_json() == events[0].to_json()

    stored_position = checkpoints[1].position.model_dump(mode="json")
    checkpoint = Checkpoint(position=stored_position, tensors=checkpoints[1].tensors)
    resumed_result, resumed_events, _ = run_search(setup, checkpoint=checkpoint)
    assert resumed_result == result
    assert [event.to_json() for event in resumed_events] == [e.to_json() for e in events[1:]]


def test_search_behind_schedule_takes_only_its_first_step():
    get_time_s = itertools.count().__next__
    result, events, _ = run_search(create_search_setup("darts", seconds=1), get_time_s=get_time_s)
    assert [event.steps for event in events] == [1] and result.step_fraction == 1 / 6
