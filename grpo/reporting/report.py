"""One self-contained HTML page for one or more runs. It holds no script and loads nothing."""

from pathlib import Path

from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.thumbnails import Thumbnails
from grpo.console import Console
from grpo.errors import first_line
from grpo.reporting.callback import Callback
from grpo.reporting.charts import overall_sections, slice_sections
from grpo.reporting.logs import Log, RunLogs, run_names
from grpo.reporting.rollouts import Record
from grpo.reporting.shown import Presenter, record_of_sample
from grpo.reporting.templates import render


class ReportWriter(Callback):
    """Writes the report however the run ends. A failed write only warns, so as not to hide why the run ended."""

    def __init__(self, folder: RunFolder, console: Console) -> None:
        self.folder = folder
        self.console = console

    def on_end(self, final: Path | None) -> None:
        try:
            self.folder.write("report.html", render_report([self.folder.path]))
            self.console.say(f"Report: {self.folder.path / 'report.html'}")
        except Exception as error:
            self.console.warn(f"The report was not written: {first_line(error)}")


def render_report(folders: list[Path]) -> str:
    runs = [RunLogs(name, folder) for name, folder in zip(run_names(folders), folders, strict=True)]
    slices = slice_sections(runs, [run.steps for run in runs], [run.evaluations for run in runs])
    samples = [(_shown(run, run.before_and_after()), _shown(run, run.groups())) for run in runs]
    return render("reporting/report.html", runs=runs, sections=overall_sections(runs) | slices, samples=samples)


def _shown(run: RunLogs, groups: list[Log]) -> list[list[Record]]:
    presenter = Presenter(Thumbnails(run.folder), run.weights)
    return [[presenter.shown(record_of_sample(_shareable(line))) for line in group] for group in groups]


def _shareable(line: Record) -> Record:
    """Leave out what a reward has logged, and why it failed. Either may quote a server."""
    return line | {"extras": {}, "failures": dict.fromkeys(line.get("failures", ()))}
