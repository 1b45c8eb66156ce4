"""Fits the first weights of the planner's chances to recordings: python -m tools.fit answers.json..."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer

from specdec_cli.drafting.chances import PRIORS, Chances, Evidence
from specdec_cli.drafting.lookup import Lookup
from specdec_cli.measure.pair.simulation import Recording
from tools.replay import load

Weights = dict[str, list[float]]
STACKED = 3  # Some regressions take the output of others as a feature.


def main(files: list[Path]) -> None:
    recordings = [recording for file in files for recording in load(file)]
    weights = {name: [weight for weight, _ in prior] for name, prior in PRIORS.items()}
    for _ in range(STACKED):
        weights |= {name: fit(rows, weights[name]) for name, rows in lessons(recordings, weights).items()}
    for name, values in weights.items():
        print(f"{name}: {np.round(values, 2).tolist()}")


def lessons(recordings: Sequence[Recording], weights: Weights) -> dict[str, list[list[float]]]:
    """What each regression would have learned from, with its weights held still. The outcome ends each row."""
    rows = defaultdict(list)
    for recording in recordings:
        chances, lookup = Chances(), Lookup(recording.prompt)
        for name, model in chances.models.items():
            model.weights = weights[name]
            model.learn = lambda features, happened, name=name: rows[name].append([*features, happened])
        for token, ranked in zip(recording.answer, recording.forecasts, strict=True):
            chances.learn(Evidence(lookup.match(()), ranked), token)
            lookup.add(token)
    return rows


def fit(rows: list[list[float]], start: list[float]) -> list[float]:
    """Newton's method. A weak pull toward the start holds the weights of features that never occur."""
    table, weights = np.array(rows, float), np.array(start)
    features, outcomes = table[:, :-1], table[:, -1]
    for _ in range(12):
        chances = 1 / (1 + np.exp(-features @ weights))
        curvature = (features.T * chances * (1 - chances)) @ features + np.eye(len(weights))
        weights += np.linalg.solve(curvature, features.T @ (outcomes - chances) - (weights - start))
    return weights.tolist()


if __name__ == "__main__":
    typer.run(main)
