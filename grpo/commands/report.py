"""`grpo report`: write the HTML page of one or more runs."""

from pathlib import Path

from grpo.checkpoint.authorship import is_report
from grpo.files import check_output, write_text
from grpo.reporting.report import render_report


def report_command(runs: list[Path], output: Path | None) -> None:
    if output is None:
        output = runs[0] / "report.html" if len(runs) == 1 else Path("report.html")
    page = render_report(runs)
    check_output(output, is_report)
    write_text(output, page)
    print(output)
