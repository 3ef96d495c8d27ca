"""A report as a table, as JUnit XML and as a plot."""

import io
import math
from pathlib import Path
from xml.etree import ElementTree

from llmc.base.errors import LlmcError
from llmc.base.extras import require
from llmc.golden.golden_file import Source
from llmc.golden.report import PATHS, Report

_KINDS = {
    "transformers": "transformers",
    "remote-code": "the checkpoint's own code",
    "composed": "transformers' body with the checkpoint's head",
    "engine": "an llmc engine (a baseline, not an independent reference)",
}
_PLOT_FORMATS = ("png", "svg", "pdf")


def _printable(text: str) -> str:
    """Names come from files, and must not steer a terminal or break XML."""
    return "".join(character if character.isprintable() else "?" for character in text)


def describe_source(source: Source) -> str:
    adapter = f" with {source.adapter}" if source.adapter else ""
    return _printable(f"{source.name}{adapter}, computed in {source.dtype} by {_KINDS.get(source.kind, source.kind)}")


def table(report: Report) -> str:
    """Mean relative error by stage and path, then the worst row and the scale error of any path."""

    def number(value: float) -> str:
        return f"{value:.1e}" if math.isfinite(value) else "NaN"

    def largest(values: list[float]) -> str:
        return number(max(values, key=lambda value: math.inf if math.isnan(value) else abs(value))) if values else "-"

    paths = [path for path in PATHS if any(result.path == path for result in report.results)]
    extras = [name for name in ("worst", "scale", "kl") if any(name in result.values for result in report.results)]
    limits = [number(getattr(report.tolerance, name)) for name in ["mean"] * len(paths) + extras]
    rows = [["stage", *paths, *extras, ""]]
    for stage, results in report.by_stage().items():
        means = {result.path: number(result.values["mean"]) for result in results}
        others = [largest([result.values[name] for result in results if name in result.values]) for name in extras]
        verdict = "FAIL" if any(result.faults for result in results) else ""
        rows.append([stage, *(means.get(path, "-") for path in paths), *others, verdict])
    rows.append(["limit", *limits, ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
    lines += ["", f"Golden: {describe_source(report.reference)}. Limits are for {' + '.join(report.roundings)}."]
    if tokens := report.same_tokens:
        lines.append(f"The engine's own choice was the golden's token at {sum(tokens)} of {len(tokens)} steps.")
    return "\n".join([*lines, *map(_printable, report.notes)])


def junit(report: Report) -> bytes:
    """A test case for each stage on each path."""
    counts = {"tests": str(len(report.results)), "failures": str(len(report.failures)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=_printable(f"llmc golden {report.engine.name}"))
    for result in report.results:
        case = ElementTree.SubElement(suite, "testcase", classname=f"golden.{result.path}", name=result.stage)
        if result.faults:
            ElementTree.SubElement(case, "failure", message="; ".join(result.faults)).text = report.summary
    ElementTree.SubElement(suite, "system-out").text = f"{table(report)}\n{report.summary}"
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

    stages = list(report.by_stage())
    figure = Figure(figsize=(max(8, len(stages) / 5), 4.8), layout="constrained")
    axes = figure.subplots()
    for path, marker in zip(PATHS, "os^vD", strict=True):
        if results := [result for result in report.results if result.path == path]:
            means = [max(result.values["mean"], 1e-9) for result in results]  # 0 has no place on a log scale
            axes.plot([stages.index(result.stage) for result in results], means, marker=marker, ms=4, label=path)
    axes.axhline(report.tolerance.mean, color="grey", linestyle="--", label="limit")
    title = "Passed"
    if report.failures:
        first = report.failures[0]
        axes.axvspan(stages.index(first.stage) - 0.4, stages.index(first.stage) + 0.4, color="red", alpha=0.15)
        title = f"First divergence: {first.stage}" + ("" if first.finite else " (NaN or infinity)")
    axes.set_xticks(range(len(stages)), stages, rotation=90)
    axes.set(yscale="log", ylabel="mean relative error", title=title)
    figure.legend(loc="outside right upper")
    figure.savefig(image := io.BytesIO(), format=format)
    return image.getvalue()
