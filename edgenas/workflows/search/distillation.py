"""Selecting and training a teacher for the winner's final training."""

import math

from edgenas.algorithms.successive_halving import rank_candidates
from edgenas.core.errors import InfeasibleModelError
from edgenas.core.records import Architecture, Candidate
from edgenas.runs.events import DistillationPlanEvent, InfeasibleEvent, PromotionEvent, TeacherEvent
from edgenas.runs.state import RunState
from edgenas.workflows.candidate_training import CandidateTrainer, TrainingRequest
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.search.state import SearchState

_TIME_FRACTION = 0.4
_TRIALS_FRACTION = 0.25  # of the teacher's time
_MIN_LATENCY_RATIO = 1.5  # of a teacher to the winner
_MAX_CONTENDERS = 4
_TRIAL_IMAGES, _MIN_EPOCHS, _MAX_EPOCHS = 2000, 3, 15


def plan_distillation(
    state: SearchState, winner: Candidate, remaining_s: float, train_count: int
) -> DistillationPlanEvent:
    """Take as contenders each unmodified backbone, at the largest size that can be trained.

    One that meets the budget is excluded, since the winner has already beaten it.
    """
    assert winner.latency is not None
    time_budget, teacher_s = state.time_budget, _TIME_FRACTION * remaining_s
    max_ms = state.memory_bound_latency_ms
    if time_budget.is_limited:
        image_count = max(_MIN_EPOCHS * train_count, _TRIAL_IMAGES)
        max_ms = min(max_ms, teacher_s / image_count / time_budget.estimate_seconds_per_image(1.0))
    min_ms = _MIN_LATENCY_RATIO * winner.latency.p50
    if math.isfinite(state.limit_ms):
        min_ms = max(min_ms, state.limit_ms)
    contenders = []
    for family in state.baseline_families:
        trainable = [genotype for genotype in family if state.get_latency_ms(genotype) <= max_ms]
        if trainable and state.get_latency_ms(trainable[-1]) > min_ms:
            contenders.append(trainable[-1])
    contenders = sorted(contenders, key=state.get_latency_ms)[-_MAX_CONTENDERS:]
    return DistillationPlanEvent(
        contenders=[state.space.get_architecture(genotype) for genotype in contenders],
        seconds=teacher_s if time_budget.is_limited else None,
        timed=time_budget.builds is None,
    )


def train_teacher(
    recorder: RunRecorder, trainer: CandidateTrainer, final_epochs: float | None
) -> None:
    """Give each planned contender a trial, and train the best for the rest of the plan's time."""
    journal, jobs = recorder.journal, trainer.jobs
    plan = journal.find(DistillationPlanEvent)
    if plan is None or not plan.contenders or journal.find(TeacherEvent):
        return
    recorder.begin_stage("Training a teacher")
    epochs = min(final_epochs or _MAX_EPOCHS, _MAX_EPOCHS)
    trial_s = plan.seconds and _TRIALS_FRACTION * plan.seconds / len(plan.contenders)
    trial_schedule = jobs.create_schedule(min(_TRIAL_IMAGES / jobs.train_count, epochs), trial_s)
    for index, architecture in enumerate(plan.contenders):
        has_failed = journal.find(InfeasibleEvent, contender=index)
        if has_failed or _find_candidate(recorder.state, architecture):
            continue
        try:
            job = jobs.create_measure_job(architecture, timed=plan.timed)
            measurement = trainer.queue.executor.run(job)
            trial = trainer.train(TrainingRequest(architecture, trial_schedule))
            trainer.record_candidate(architecture, measurement, trial)
        except InfeasibleModelError as error:
            recorder.record_infeasible(architecture, error, "teacher", contender=index)
    trained = filter(None, (_find_candidate(recorder.state, a) for a in plan.contenders))
    for best in rank_candidates(trained)[:1]:
        if not journal.find(PromotionEvent, id=best.id, rung="teacher"):
            timeout_s = plan.seconds and plan.elapsed_s + plan.seconds - recorder.clock.elapsed_s
            schedule = jobs.create_schedule(epochs, timeout_s, test_transforms=True)
            trainer.submit_promotion(best, schedule, "teacher")
            trainer.queue.wait_for_all()
        recorder.record(TeacherEvent(id=best.id))


def _find_candidate(state: RunState, architecture: Architecture) -> Candidate | None:
    return next((c for c in state.candidates.values() if c.architecture == architecture), None)
