"""Compare two checkouts on the main job (search, export, predict) with the same seed.

    python benchmarks/parity.py photos/ --reference ../release --latency-budget 1 --repeats 3
    python benchmarks/parity.py photos/ --checkout ../release --latency-budget 1 --save release.json
    python benchmarks/parity.py photos/ --reference release.json

Each job runs on the cpu profile, in its own process and with an empty edgenas cache. The exit
status is 1 if any result differs. Only the documented API and file formats are used, so the two
checkouts may have different module layouts. These inputs would otherwise vary between jobs:

- Latencies. A graph is timed when it is first seen. From then on, each ONNX Runtime call of that
  graph still runs, but advances `time.perf_counter_ns` by the recorded time. The reference model
  is replayed too, so the drift correction is exactly 1 and the number of timed calls is fixed.
- The clock. With counts and no time limit, a search runs no pilot, derives no latency ceiling from
  training speed, and takes multiply-adds as a candidate's cost. With --time it does use the clock,
  so edgenas is given a `time.monotonic` that only optimizer steps and replayed calls advance.
- Memory plans, by a fixed --memory-budget. They are compared, in case the machine has less free.
- Summation order, by a fixed --threads. A saved result is valid only for the same CPU model and
  library versions.
"""

import argparse
import hashlib
import importlib.metadata
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

Result = dict[str, Any]

COUNT_DEFAULTS = {"evaluations": 10, "epochs": 3.0, "final_epochs": 3.0}
SEARCH_OPTIONS = (*COUNT_DEFAULTS, "time", "space", "latency_budget", "max_images", "seed")
PREDICTION_COUNT = 200
RECORDING_CALL_COUNT = 15
# The simulated duration of an optimizer step, for --time.
STEP_S, STEP_S_PER_PARAMETER = 0.01, 1e-7

# For each compared sequence: its event kinds, and the fields of those events that must be equal.
SEQUENCES = {
    "probes": (("probe", "finalist"), ("genotype", "source", "latency", "params", "macs")),
    "schedule": (("pilot", "ladder", "rung"), ("epochs", "ids", "seconds", "seconds_per_image")),
    "plans": (("plan",), ("summary", "batch_size", "plan")),
    "candidates": (("candidate",), ("id", "summary", "source", "architecture", "score", "weights")),
    "promotions": (("promotion",), ("id", "score", "weights")),
    "final training": (("trained", "discarded"), ("id", "score", "schedule", "teacher", "weights")),
}


class LatencyReplay:
    """Makes `time.perf_counter_ns` show a recorded duration for each ONNX Runtime call."""

    def __init__(self, call_ns_by_graph: dict[str, int]) -> None:
        self.call_ns_by_graph = call_ns_by_graph
        self.now_ns = 0
        self.recorded_count = 0
        self.recording_wall_s = self.recording_cpu_s = 0.0

    def install(self) -> None:
        import onnxruntime

        replay = self

        class ReplayedSession(onnxruntime.InferenceSession):
            def __init__(self, model: bytes, *args: Any, **kwargs: Any) -> None:
                super().__init__(model, *args, **kwargs)
                self.graph_key = hash_graph_structure(model)

            def run(self, *args: Any, **kwargs: Any) -> Any:
                real_run = super().run
                if self.graph_key not in replay.call_ns_by_graph:
                    replay.record(self.graph_key, lambda: real_run(*args, **kwargs))
                replay.now_ns += replay.call_ns_by_graph[self.graph_key]
                return real_run(*args, **kwargs)

        onnxruntime.InferenceSession = ReplayedSession
        time.perf_counter_ns = lambda: self.now_ns

    def record(self, graph_key: str, call: Any) -> None:
        """Store the median duration of `call`. The time that this takes is not the job's."""
        start_cpu_s, times_s = time.process_time(), [time.perf_counter()]
        for _ in range(RECORDING_CALL_COUNT):
            call()
            times_s.append(time.perf_counter())
        median_s = statistics.median(end - start for start, end in itertools.pairwise(times_s))
        self.call_ns_by_graph[graph_key] = round(1e9 * median_s)
        self.recorded_count += 1
        self.recording_wall_s += times_s[-1] - times_s[0]
        self.recording_cpu_s += time.process_time() - start_cpu_s

    def require_replayed(self, events: list[Result]) -> None:
        """Exit if a latency in `events` is not a recorded one, which would void the comparison."""
        recorded_ns = set(self.call_ns_by_graph.values())
        for event in events:
            if (
                event["event"] == "probe"
                and round(1e6 * event["latency"]["p50"]) not in recorded_ns
            ):
                sys.exit(
                    f"The probe latency {event['latency']['p50']} ms was not replayed: edgenas "
                    "must time onnxruntime.InferenceSession.run with time.perf_counter_ns."
                )


def hash_graph_structure(serialized_model: bytes) -> str:
    """Hash a model's operators, attributes and shapes, but not its names or weight values."""
    import onnx

    graph = onnx.load_from_string(serialized_model).graph
    weight_shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    inputs = [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.input]
    nodes = [
        (
            node.op_type,
            sorted(attribute.SerializeToString() for attribute in node.attribute),
            [weight_shapes.get(name) for name in node.input],
        )
        for node in graph.node
    ]
    return hashlib.sha256(repr((inputs, nodes)).encode()).hexdigest()[:16]


def install_simulated_clock(replay: LatencyReplay) -> None:
    """Give edgenas a `time.monotonic` that counts optimizer steps and replayed calls.

    Reading it does not advance it, so checkouts may read it a different number of times. Other
    libraries, and the memory guard in `edgenas.device`, keep the real clock for their timeouts.
    """
    from torch.optim.optimizer import register_optimizer_step_post_hook

    real_monotonic, training_s = time.monotonic, 1.0

    def advance_clock(optimizer: Any, *_: Any) -> None:
        nonlocal training_s
        parameters = (tensor for group in optimizer.param_groups for tensor in group["params"])
        training_s += STEP_S + STEP_S_PER_PARAMETER * sum(tensor.numel() for tensor in parameters)

    def read_clock() -> float:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("edgenas.") and not caller.startswith("edgenas.device."):
            return training_s + replay.now_ns / 1e9
        return real_monotonic()

    register_optimizer_step_post_hook(advance_clock)
    time.monotonic = read_clock


def hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def hash_onnx_file(path: Path) -> str:
    """Hash a model with a constant in place of the edgenas version that wrote it."""
    import onnx

    model = onnx.load(path)
    model.producer_version = "0.1.0"
    return hashlib.sha256(model.SerializeToString()).hexdigest()


def select_events(events: list[Result], kinds: tuple[str, ...], fields: tuple[str, ...]) -> list:
    return [
        {name: event[name] for name in ("event", *fields) if name in event}
        for event in events
        if event["event"] in kinds
    ]


def run_job(job_directory: Path) -> None:
    """In the subprocess: run the job in `job_directory`/job.json, and write result.json."""
    job = json.loads((job_directory / "job.json").read_text())
    replay = LatencyReplay(job["latencies"])
    replay.install()
    if job["options"]["time"]:
        install_simulated_clock(replay)
    import edgenas

    if not Path(edgenas.__file__).is_relative_to(job["checkout"]):
        sys.exit(f"Imported {edgenas.__file__}, which is not in the checkout {job['checkout']}.")
    run = edgenas.search(
        profile="cpu", data=job["data"], out=job_directory / "run", quiet=True, **job["options"]
    )
    bundle = edgenas.export(run, quiet=True)
    dataset = json.loads((run.path / "dataset.json").read_text())
    test_paths = dataset["test"]["paths"]
    test_paths = test_paths[:: max(1, len(test_paths) // PREDICTION_COUNT)]
    predictions = edgenas.predict(bundle, *(Path(dataset["root"], path) for path in test_paths))

    events = [json.loads(line) for line in (run.path / "events.jsonl").read_text().splitlines()]
    replay.require_replayed(events)
    compared = {name: select_events(events, *selection) for name, selection in SEQUENCES.items()}
    compared |= {
        "winner": {"id": run.winner.id, "architecture": run.winner.architecture},
        "weights bytes": hash_file(run.path / "weights" / run.winner.weights),
        "ONNX bytes": hash_onnx_file(bundle.path / "model.onnx"),
        "test accuracy": bundle.report["test_accuracy"],
        "predictions": [[result["label"], result["score"]] for result in predictions],
    }
    result = {
        "compared": compared,
        "winner_summary": run.winner.summary,
        "environment": {"device": bundle.report["device"]}
        | {name: importlib.metadata.version(name) for name in ("torch", "numpy", "scipy")},
        "latencies": replay.call_ns_by_graph,
        "recorded_count": replay.recorded_count,
        "recording_wall_s": replay.recording_wall_s,
        "recording_cpu_s": replay.recording_cpu_s,
    }
    (job_directory / "result.json").write_text(json.dumps(result))


def get_children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_checkout(checkout: Path, data: Path, settings: Result, latencies: dict[str, int]) -> Result:
    """Run the job in a subprocess, add new recordings to `latencies`, and return its result."""
    with tempfile.TemporaryDirectory(prefix="edgenas-parity-") as directory_name:
        directory = Path(directory_name)
        job = {"checkout": str(checkout), "data": str(data), "latencies": latencies, **settings}
        (directory / "job.json").write_text(json.dumps(job))
        environment = {"PYTHONPATH": str(checkout), "EDGENAS_CACHE": str(directory / "cache")}
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            environment[name] = str(settings["threads"])
        command = [sys.executable, str(Path(__file__).resolve()), "--run-job", directory_name]
        start_wall_s, start_cpu_s = time.perf_counter(), get_children_cpu_s()
        status = subprocess.run(command, cwd=directory, env=os.environ | environment).returncode
        wall_s, cpu_s = time.perf_counter() - start_wall_s, get_children_cpu_s() - start_cpu_s
        if status:
            sys.exit(f"The job on {checkout} failed with exit status {status}.")
        result = json.loads((directory / "result.json").read_text())
    latencies |= result.pop("latencies")
    result["wall_s"] = wall_s - result.pop("recording_wall_s")
    result["cpu_s"] = cpu_s - result.pop("recording_cpu_s")
    return result


def find_difference(expected: Any, actual: Any, location: str = "") -> str | None:
    """Describe the first difference between two JSON values. Keys that `actual` adds are none."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        children = [(f"{location}.{key}", expected[key], actual.get(key)) for key in expected]
    elif isinstance(expected, list) and isinstance(actual, list):
        pairs = enumerate(itertools.zip_longest(expected, actual, fillvalue="(missing)"))
        children = [(f"{location}[{index}]", *pair) for index, pair in pairs]
    elif expected == actual:
        return None
    else:
        return f"{location} {expected!r:.100} in the reference, {actual!r:.100} here".strip()
    differences = (find_difference(first, second, path) for path, first, second in children)
    return next(filter(None, differences), None)


def print_job(side: str, result: Result) -> None:
    compared = result["compared"]
    sources = [candidate.get("source") for candidate in compared["candidates"]]
    proposal_count = sum(source not in (None, "prior") for source in sources)
    print(
        f"{side:9}  wall {result['wall_s']:.1f} s, CPU {result['cpu_s']:.1f} s; "
        f"{len(sources)} candidates ({proposal_count} from CA-NAS), "
        f"{len(compared['promotions'])} promotions, {result['recorded_count']} graphs newly timed; "
        f"test accuracy {compared['test accuracy']:.2%} from {result['winner_summary']}",
        flush=True,
    )


def compare_results(reference_results: list[Result], checkout_results: list[Result]) -> bool:
    """Print how every job compares with the reference's first, and return whether all match."""
    expected, *others = reference_results + checkout_results
    if difference := find_difference(expected["environment"], others[-1]["environment"]):
        print(f"Warning: results are not comparable across environments: {difference}.")
    is_equal = True
    for name, value in expected["compared"].items():
        differences = (find_difference(value, other["compared"][name]) for other in others)
        difference = next(filter(None, differences), None)
        print(f"{name:15} {f'DIFFERENT: {difference}' if difference else 'equal'}")
        is_equal &= difference is None
    # Other load on the machine only ever adds time, so each side's minimum is its best estimate.
    for label, key in (("wall time", "wall_s"), ("CPU time", "cpu_s")):
        reference_s = min(result[key] for result in reference_results)
        checkout_s = min(result[key] for result in checkout_results)
        print(
            f"{label:15} {checkout_s / reference_s:.3f} x the reference "
            f"({checkout_s:.1f} s against {reference_s:.1f} s, the fastest job of each)"
        )
    return is_equal


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a directory of labelled image files")
    parser.add_argument(
        "--reference", type=Path, help="a checkout, or a file from --save, which has the settings"
    )
    parser.add_argument(
        "--checkout", type=Path, default=Path(__file__).parents[1], help="default: this one"
    )
    parser.add_argument("--save", type=Path, help="write the results of --checkout to a JSON file")
    parser.add_argument("--repeats", type=int, default=1, help="jobs for each checkout")
    job = parser.add_argument_group("settings", "As for `edgenas search`, except where described.")
    job.add_argument("--space")
    job.add_argument("--latency-budget", type=float)
    job.add_argument("--evaluations", type=int)
    job.add_argument("--epochs", type=float)
    job.add_argument("--final-epochs", type=float)
    job.add_argument("--time", help="on the simulated clock; removes the default counts")
    job.add_argument("--max-images", type=int)
    job.add_argument("--seed", type=int)
    job.add_argument("--memory-budget", help="default: 4GiB")
    job.add_argument("--threads", type=int, help="for torch and BLAS; default: 1")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {arguments.repeats}")
    if not (arguments.reference or arguments.save):
        parser.error("pass --reference, --save or both")
    is_saved = arguments.reference and arguments.reference.is_file()
    for checkout in (arguments.checkout, None if is_saved else arguments.reference):
        if checkout and not (checkout / "edgenas/__init__.py").is_file():
            parser.error(f"{checkout} is not a checkout of edgenas")
    for name in (*SEARCH_OPTIONS, "memory_budget", "threads"):
        if is_saved and getattr(arguments, name) is not None:
            parser.error(f"--{name.replace('_', '-')} is fixed by {arguments.reference}")
    return arguments


def create_settings(arguments: argparse.Namespace) -> Result:
    options = {name: getattr(arguments, name) for name in SEARCH_OPTIONS}
    defaults = {"space": "auto", "seed": 0} | ({} if arguments.time else COUNT_DEFAULTS)
    options |= {name: value for name, value in defaults.items() if options[name] is None}
    options["memory_budget"] = arguments.memory_budget or "4GiB"
    return {"options": options, "threads": arguments.threads or 1}


def main() -> int:
    arguments = parse_arguments()
    checkouts = {"checkout": arguments.checkout}
    results: dict[str, list[Result]] = {"reference": [], "checkout": []}
    settings, latencies = create_settings(arguments), {}
    if arguments.reference and arguments.reference.is_file():
        saved = json.loads(arguments.reference.read_text())
        settings, latencies = saved["settings"], saved["latencies"]
        results["reference"] = saved["results"]
        print_job("saved", saved["results"][0])
    elif arguments.reference:
        checkouts = {"reference": arguments.reference} | checkouts

    sides = list(checkouts)
    for _ in range(arguments.repeats):
        for side in sides:
            checkout, data = checkouts[side].resolve(), arguments.data.resolve()
            results[side].append(run_checkout(checkout, data, settings, latencies))
            print_job(side, results[side][-1])
        sides.reverse()

    if arguments.save:
        saved = {"settings": settings, "latencies": latencies, "results": results["checkout"]}
        arguments.save.parent.mkdir(parents=True, exist_ok=True)
        arguments.save.write_text(json.dumps(saved))
    if arguments.reference and not compare_results(results["reference"], results["checkout"]):
        return 1
    return 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run-job"]:
        run_job(Path(sys.argv[2]))
    else:
        sys.exit(main())
