"""What the programs print at the end of an evaluation."""

import os
import textwrap

from robust_vit_jax.evaluation.details import describe_checkpoint
from robust_vit_jax.evaluation.markdown import accuracy_table
from robust_vit_jax.evaluation.report import REPORT_MARKDOWN, Report


def describe_results(report: Report, workdir: str) -> str:
    return (
        f"\nAccuracy (%) on {report['examples']:,} test images\n\n{accuracy_table(report)}\n\n"
        f"{textwrap.fill(report['verdict'], 100)}\n\n"
        f"Checkpoint: {describe_checkpoint(report['checkpoint'])}\n"
        f"Report: {os.path.join(workdir, REPORT_MARKDOWN)}"
    )
