"""A report as a table, as JUnit XML and as a plot."""

import io
import math
from pathlib import Path
from xml.etree import ElementTree

from llmc.base.errors import LlmcError, printable
from llmc.base.extras import require
from llmc.golden.golden_file import Provenance
from llmc.golden.report import Report
from llmc.golden.results import PATHS, Result

_KINDS = {
    "transformers": "transformers",
    "remote-code": "the checkpoint's own code",
    "composed": "transformers' body with the checkpoint's head",
    "engine": "an llmc engine (a baseline, not an independent reference)",
}
_PLOT_FORMATS = ("png", "svg", "pdf")


def describe_source(source: Provenance) -> str:
    adapter = f" with {source.adapter}" if source.adapter else ""
    kind = _KINDS.get(source.kind, source.kind)
    return printable(f"{source.name}{adapter}, computed in {source.dtype} by {kind}")


def text(report: Report) -> str:
    """The verdict, the table, and then what the table has no column for."""
    lines = [report.summary, "", *_table(report), ""]
    for finding in report.findings:
        lines += [f"{finding.stage}: FAIL: {fault}" for fault in finding.faults]
    if same := [finding.stage for finding in report.findings if not finding.faults]:
        lines.append(f"The same as the golden's: {', '.join(same)}.")
    lines += [f"Golden: {describe_source(report.reference)}.", *report.notes]
    return "\n".join(map(printable, lines))


def _largest(values: list[float]) -> str:
    if not values:
        return "-"
    return f"{max(values, key=abs):.1e}" if all(map(math.isfinite, values)) else "NaN"


def _table(report: Report) -> list[str]:
    """Mean relative error by stage and path, the largest of the other measures on any path, and the bias alone."""
    paths = [path for path in PATHS if any(result.path == path for result in report.results)]
    measured = {name for result in report.results for name in result.values}
    extras = [name for name in ("worst", "scale", "kl") if name in measured]
    alone = ["bias alone", "its limit"] if report.alone else []
    rows = [["stage", *paths, *extras, *alone, ""]]
    for stage, entries in report.stages.items():
        results = [entry for entry in entries if isinstance(entry, Result)]
        cells = [[result.values["mean"] for result in results if result.path == path] for path in paths]
        cells += [[result.values[name] for result in results if name in result.values] for name in extras]
        if alone:
            own = [result for result in results if result.path == "alone"]
            cells += [[result.values["bias"] for result in own], [result.limits["bias"] for result in own]]
        if results:
            verdict = "FAIL" if any(entry.faults for entry in entries) else ""
            rows.append([stage, *map(_largest, cells), verdict])
    for after_tie in sorted({result.after_tie for result in report.results}):
        tolerance = report.bar.tolerance(after_tie)
        limits = [f"{getattr(tolerance, name):.1e}" for name in ["mean"] * len(paths) + extras]
        rows.append(["after a tie" if after_tie else "limit", *limits, *[""] * len(alone), ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return ["  ".join(row).rstrip() for row in aligned]


def junit(report: Report) -> bytes:
    """A test case for each stage on each path."""
    entries = [entry for stage in report.stages.values() for entry in stage]
    counts = {"tests": str(len(entries)), "failures": str(len(report.failures)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    name = printable(f"llmc golden {report.engine.name}")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name)
    for entry in entries:
        path = entry.path + " after a tie" * entry.after_tie if isinstance(entry, Result) else "settings"
        case = ElementTree.SubElement(suite, "testcase", classname=f"golden.{path}", name=entry.stage)
        if entry.faults:
            failure = ElementTree.SubElement(case, "failure", message=printable("; ".join(entry.faults)))
            failure.text = printable(report.summary)
    ElementTree.SubElement(suite, "system-out").text = text(report)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def plot_format(path: Path) -> str:
    """Asked before the check, so that a wrong name or a missing library does not waste one."""
    if (suffix := path.suffix.lower().removeprefix(".")) not in _PLOT_FORMATS:
        raise LlmcError(f"Cannot draw {path}: its name must end in one of .{', .'.join(_PLOT_FORMATS)}.")
    require("matplotlib", "plot", "--plot")
    return suffix


def plot(report: Report, format: str) -> bytes:
    from matplotlib.figure import Figure

    stages = list(report.stages)
    figure = Figure(figsize=(max(8, len(stages) / 5), 4.8), layout="constrained")
    axes = figure.subplots()
    for path, marker in zip((*PATHS, "alone"), "os^vD*", strict=True):
        results = [result for result in (*report.results, *report.alone) if result.path == path]
        measure = "bias" if path == "alone" else "mean"
        # 0 has no place on a log scale.
        points = sorted((stages.index(one.stage), max(one.values[measure], 1e-9)) for one in results)
        if points:
            axes.plot(*zip(*points, strict=True), marker=marker, ms=4, label=path)
    axes.axhline(report.bar.tolerance().mean, color="grey", linestyle="--", label="limit")
    title = "Passed"
    if report.failures:
        first = report.failures[0]
        place = stages.index(first.stage)
        axes.axvspan(place - 0.4, place + 0.4, color="red", alpha=0.15)
        broken = isinstance(first, Result) and not first.finite
        title = f"First divergence: {first.stage}" + " (NaN or infinity)" * broken
    axes.set_xticks(range(len(stages)), stages, rotation=90)
    axes.set(yscale="log", ylabel="mean relative error", title=title)
    figure.legend(loc="outside right upper")
    figure.savefig(image := io.BytesIO(), format=format)
    return image.getvalue()
