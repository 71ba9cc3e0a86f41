"""Writes the tables and the plot of docs/results.md from the runs in study.csv.

    python bench/study_report.py

A figure is a mean over the folds. Each fold has its own test groups and its own seed, so the spread between
folds holds both kinds of noise, and Student's interval of the folds' paired differences covers both.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from report import Row, markdown, number, replace_block
from scipy import stats
from study import RESULTS, TASKS, Outcome, Trial, read_results

DOCS = Path(__file__).parents[1] / "docs"
NAMES = {
    "boxes": "Boxes",
    "dilated": "Best dilation",
    "shaped": "Designed",
    "refined": "Refined",
    "shaped 13": "Designed, 13 taps",
}
Results = dict[Trial, Outcome]


def best_by_fold(results: Results, task: str, layers: int, *methods: str) -> list[Outcome]:
    """For each fold, the run of these methods that is best on validation, charged with all their training."""
    best = max if TASKS[task].preset else min
    chosen = []
    for fold in range(TASKS[task].folds):
        runs = [
            outcome
            for trial, outcome in results.items()
            if (trial.task, trial.layers, trial.fold) == (task, layers, fold) and trial.method in methods
        ]
        if runs:
            outcome = best(runs, key=lambda run: run.validation)
            chosen.append(outcome._replace(training_s=sum(run.training_s for run in runs)))
    return chosen


def by_method(results: Results, task: str, layers: int) -> dict[str, list[Outcome]]:
    runs = {method: best_by_fold(results, task, layers, method) for method in NAMES}
    return {method: outcomes for method, outcomes in runs.items() if outcomes}


def column(runs: list[Outcome], name: str) -> np.ndarray:
    return np.array([getattr(run, name) for run in runs])


def difference(runs: list[Outcome], boxes: list[Outcome]) -> tuple[float, float]:
    """The mean difference of the test scores, and half the width of its 95% interval."""
    paired = np.array([run.test - box.test for run, box in zip(runs, boxes, strict=False)])
    return paired.mean(), stats.t.ppf(0.975, len(paired) - 1) * stats.sem(paired)


def score_text(task: str, runs: list[Outcome]) -> str:
    mean = column(runs, "test").mean()
    return f"{mean:.1f}%" if TASKS[task].preset else f"{mean:.3f}"


def difference_text(task: str, runs: list[Outcome], boxes: list[Outcome]) -> str:
    """Bold if the interval excludes zero."""
    mean, half = difference(runs, boxes)
    digits = 1 if TASKS[task].preset else 3
    text = f"{mean:+.{digits}f} ± {half:.{digits}f}"
    return f"**{text}**" if abs(mean) > half else text


def primary_rows(results: Results) -> list[Row]:
    rows = []
    for name, task in TASKS.items():
        layers = task.depths[0]
        boxes = best_by_fold(results, name, layers, "boxes")
        shapes = best_by_fold(results, name, layers, "shaped", "refined")
        row = {"Data": name.capitalize(), "Layers": str(layers), "Folds": str(len(shapes))}
        row |= {"Boxes": score_text(name, boxes), "Shapes": score_text(name, shapes)}
        rows.append(row | {"Shapes less boxes": difference_text(name, shapes, boxes)})
    return rows


def method_rows(results: Results) -> tuple[list[Row], list[Row]]:
    """The table of scores and the table of times, with a row for each network."""
    scores, times = [], []
    for name, task in TASKS.items():
        for layers in task.depths:
            runs = by_method(results, name, layers)
            boxes = runs.pop("boxes")
            network = {"Data": name.capitalize(), "Layers": str(layers)}
            scoring, training = column(boxes, "scoring_us"), column(boxes, "training_s")
            scores.append(network | {"Boxes": score_text(name, boxes)})
            times.append(network | {"Boxes": f"{number(np.median(scoring))} µs, {np.median(training):.0f} s"})
            for method, outcomes in runs.items():
                scores[-1][NAMES[method]] = difference_text(name, outcomes, boxes)
                ratios = (
                    np.median(column(outcomes, "scoring_us")) / np.median(scoring),
                    np.median(column(outcomes, "training_s")) / np.median(training),
                )
                times[-1][NAMES[method]] = ", ".join(f"{ratio:.1f}x" for ratio in ratios)
    return scores, times


def plot(results: Results) -> Figure:
    """Score against scoring time. A bar is the interval of the difference from boxes of the same depth."""
    figure = Figure((11, 6.5), layout="constrained")
    *panels, legend = figure.subplots(2, 3).flat
    marks = {}
    for panel, (name, task) in zip(panels, TASKS.items(), strict=True):
        for layers in task.depths:
            runs = by_method(results, name, layers)
            for method, outcomes in runs.items():
                time, score = np.median(column(outcomes, "scoring_us")), column(outcomes, "test").mean()
                _, half = difference(outcomes, runs["boxes"])
                style = {
                    "color": f"C{list(NAMES).index(method)}",
                    "marker": "sDo^v"[list(NAMES).index(method)],
                }
                marks[NAMES[method]] = panel.errorbar(time, score, half, linestyle="", elinewidth=1, **style)
                if method == "boxes":
                    panel.annotate(
                        f"{layers} layers", (time, score), (-8, 0), textcoords="offset points", ha="right"
                    )
        unit, measure = (
            ("window", "% right") if task.preset else ("forecast", "squared error (lower is better)")
        )
        panel.set(title=name.capitalize(), xlabel=f"µs to score a {unit}", ylabel=measure)
        panel.set_xlim(0, 1.1 * panel.get_xlim()[1])
    legend.axis("off")
    legend.legend(marks.values(), marks, loc="center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS)
    results = read_results(parser.parse_args().results)
    scores, times = method_rows(results)
    for name, rows in {"primary": primary_rows(results), "scores": scores, "times": times}.items():
        replace_block(DOCS / "results.md", name, markdown(rows))
    plot(results).savefig(DOCS / "images" / "accuracy-and-time.png", dpi=100)


if __name__ == "__main__":
    main()
