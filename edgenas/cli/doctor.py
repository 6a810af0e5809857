"""`edgenas doctor`."""

from edgenas.cli import options
from edgenas.core.errors import EdgenasError


def doctor(profile: options.Profile = "auto") -> None:
    """Show what was detected and what is missing."""
    from edgenas.api.doctor import diagnose_machine
    from edgenas.core.sections import Section
    from edgenas.report.render import print_sections

    diagnosis = diagnose_machine(profile)
    print_sections([Section("This machine", list(diagnosis.findings.items()))])
    for advice in diagnosis.advice:
        print(f"- {advice}")
    if diagnosis.problems:
        raise EdgenasError(" ".join(diagnosis.problems))
    print("Ready to search.")
