"""`edgenas predict`."""

from typing import Annotated

from typer import Argument

from edgenas.cli import options


def predict(
    bundle: Annotated[str, Argument(metavar="BUNDLE", help="A directory from `edgenas export`.")],
    images: options.Images,
    runtime: options.Runtime = None,
    latency_budget: options.EngineLatencyBudget = None,
    as_json: options.Json = False,
) -> None:
    """Run a bundle on images: one line each, with path, label or caption, and score."""
    from edgenas.runner.cli import predict, print_predictions

    predictions = predict(bundle, *images, runtime=runtime, latency_budget=latency_budget)
    print_predictions(predictions, as_json)
