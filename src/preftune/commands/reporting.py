"""`report`."""

from pathlib import Path

from preftune.config.inference import ReportOptions
from preftune.config.sampling import listed
from preftune.console import console_settings, say
from preftune.errors import PreftuneError
from preftune.evaluation.history import History
from preftune.evaluation.report.page import page_of, place_for_report
from preftune.kinds import Metrics
from preftune.outputs import require_writable, write_text
from preftune.run_format import REPORT_FILE, is_a_report, read_mapping


def main(options: ReportOptions) -> Path:
    """A comparison that lies in a run's folder is shown without being named."""
    paths = list(
        {path.resolve(): path for path in (Path(name).expanduser() for name in listed(options.runs))}.values()
    )
    folders = [path for path in paths if not path.is_file()]
    runs = [History.read(folder) for folder in folders]
    beside = [file for folder in folders for file in sorted(folder.glob("comparison*.json"))]
    files = {file.resolve(): file for file in (*filter(Path.is_file, paths), *beside)}
    comparisons = [_comparison(file) for file in files.values()]

    default = folders[0] / REPORT_FILE if len(folders) == 1 else Path(REPORT_FILE)
    output = default if options.output is None else Path(options.output).expanduser()
    if output.exists() and not is_a_report(output):
        raise PreftuneError(
            f"{output} exists, and is not a report.", "Choose another --output, or move it away."
        )
    require_writable(output.parent, "--output")
    if output.exists():
        say("note", f"replacing the earlier report {output}")
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, page_of(runs, comparisons))
    return output


def report_of(folder: Path) -> Path:
    """Write a run's own page again."""
    with console_settings(quiet=True):
        return main(ReportOptions(runs=[folder], output=place_for_report(folder)))


def _comparison(file: Path) -> Metrics:
    metrics = read_mapping(file) if file.suffix == ".json" else {}
    if not {"win_rate", "verdict", "samples"} <= metrics.keys():
        raise PreftuneError(
            f"{file} is not a comparison.",
            "Name a run's folder, or a file that `preftune compare --output` wrote.",
        )
    return metrics
