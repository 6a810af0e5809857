"""The subcommands of `edgenas cluster`. Each function has its subcommand's name."""

from typing import Annotated

from typer import Argument, Option

from edgenas.cli import options
from edgenas.runner.text import escape_unprintable

_Address = Annotated[str, Argument(metavar="ADDRESS", help="The scheduler's HOST or HOST:PORT.")]


def certificates(
    output_directory: Annotated[str, Argument(metavar="DIRECTORY", help="Must be new or empty.")],
) -> None:
    """Create the TLS certificates with which machines join a cluster."""
    from edgenas.execution.cluster.transport.certificates import create_certificates

    path = create_certificates(output_directory)
    print(escape_unprintable(f"Copy {path} to each machine, and pass it as --tls. Keep it secret."))


def scheduler(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Any address except loopback requires --tls.")
    ] = "127.0.0.1:8786",
    tls: options.Tls = None,
) -> None:
    """Start the scheduler, which workers and searches connect to."""
    from edgenas.api.cluster import run_scheduler

    run_scheduler(listen, tls)


def worker(
    address: _Address,
    role: Annotated[str, Option(metavar="train|measure|both", help="The jobs that it runs.")],
    profile: options.Profile = "auto",
    memory_budget: options.MemoryBudget = None,
    port: Annotated[
        int | None, Option(metavar="N", help="The port that it listens on. Default: any.")
    ] = None,
    tls: options.Tls = None,
) -> None:
    """Start a worker, which runs a cluster's jobs on this machine."""
    from edgenas.api.cluster import run_worker

    run_worker(address, role, profile=profile, memory_budget=memory_budget, port=port, tls=tls)


def status(address: _Address, tls: options.Tls = None) -> None:
    """List a cluster's workers."""
    from edgenas.api.cluster import list_workers
    from edgenas.core.sections import Section
    from edgenas.report.render import print_sections

    workers = list_workers(address, tls)
    rows = [(name, capabilities.role, str(capabilities)) for name, capabilities in workers.items()]
    print_sections([Section(f"Workers: {len(rows)}", rows, ("Name", "Role", "Profile"))])
