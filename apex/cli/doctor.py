"""The command that checks a machine."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from apex.cli import options
from apex.errors import ApexError
from apex.launch.command import errors_as_exit_codes, importing_torch

if TYPE_CHECKING:
    from apex.tools.doctor.findings import Finding


@click.command()
@click.option("--device", default="auto", help="The one to check. [default: CUDA if there is a GPU, else the CPU]")
@click.option("--prove", is_flag=True, help="Also compile, train and resume every agent there. At most 8 minutes.")
@options.redis_option("a private one")
def doctor(device: str, prove: bool, url: str | None) -> None:
    """Check this machine: server, versions, compiler, driver and device."""
    with errors_as_exit_codes("doctor"):
        with importing_torch():
            from apex.tools.doctor import checks, proof

            failed = _show(checks.check_machine(url, device))
        if prove and not failed:
            failed = _show(proof.prove(device))
        if failed:
            raise ApexError(f"these checks failed: {', '.join(failed)}")


def _show(findings: Iterable["Finding"]) -> list[str]:
    """Returns the topics that failed."""
    failed = []
    for finding in findings:
        click.echo(str(finding))
        failed += [finding.topic] * (finding.verdict == "FAILED")
    return failed
