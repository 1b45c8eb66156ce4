"""Records answers with a draft's guesses once, and replays strategies on them in seconds, without noise.

python -m tools.replay record TARGET DRAFT answers.json --prompts tools/tuning_prompts.jsonl
python -m tools.replay run answers.json --strategies auto,fixed:3,lookup
"""

import json
import random
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import typer

from specdec_cli.config.options import Settings
from specdec_cli.decoding.costs import CostTable
from specdec_cli.decoding.tree import Distribution
from specdec_cli.llama.gguf.header import Header
from specdec_cli.measure.bench.suite import BUILT_IN, read_suite
from specdec_cli.measure.pair.simulation import Recording, simulate
from specdec_cli.measure.pair.trials import listen_to_draft, write_answers
from specdec_cli.reporting import Reporter
from tools.curves import CURVES, machines

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


@app.command()
def record(
    target: Path, draft: Path, output: Path, prompts: Path = BUILT_IN, temp: float = 0, tokens: int = 128
) -> None:
    settings, records = Settings(model=str(target), temp=temp, max_tokens=tokens), []
    for case in read_suite(prompts):
        sample = write_answers(settings, [case], Reporter())
        (recording,), _ = listen_to_draft(Header(target), Header(draft), sample, settings, Reporter())
        forecasts = [[ranked.tokens.tolist(), ranked.probs.tolist()] for ranked in recording.forecasts]
        records.append(vars(recording) | {"forecasts": forecasts})
        output.write_text(json.dumps(records))


@app.command()
def run(
    files: list[Path],
    strategies: str = "auto,auto-alone,lookup,fixed:3,threshold,tree",
    curves: str = ",".join(CURVES),
    noise: float = 0.0,
    misjudged: float = 1.0,
    useless_draft: bool = False,
) -> None:
    """Prints each speed-up over plain decoding, and the worst prompt's. `auto-alone` has no draft model.

    --noise is the spread of a pass's time, and --misjudged a factor on the stored cost of all but the narrowest pass.
    """
    recordings = [spoil(one) if useless_draft else one for file in files for one in load(file)]
    print(" " * 15 + "".join(f"{name:>14}" for name in strategies.split(",")))
    for curve in curves.split(","):
        rows = (speedups(recordings, name, curve, noise, misjudged) for name in strategies.split(","))
        print(f"{curve:15}" + "".join(f"{geometric_mean(row):7.3f} ({min(row):.2f})" for row in rows))


def load(file: Path) -> list[Recording]:
    return [
        Recording(**record | {"forecasts": [Distribution(*map(np.array, ranked)) for ranked in record["forecasts"]]})
        for record in json.loads(file.read_bytes())
    ]


def spoil(recording: Recording) -> Recording:
    """The draft is as confident as it was, and never right."""
    return replace(recording, forecasts=[Distribution(tokens + 10**6, probs) for tokens, probs in recording.forecasts])


def speedups(
    recordings: list[Recording], name: str, curve: str, noise: float = 0.0, misjudged: float = 1.0
) -> list[float]:
    strategy, _, length = name.removesuffix("-alone").partition(":")
    settings = Settings(strategy=strategy, draft_max=int(length) if length else None)
    target, draft = machines(curve)
    narrowest, *wider = target.costs.base.items()
    believed = dict([narrowest, *((rows, seconds * misjudged) for rows, seconds in wider)])
    evidence = {rows: target.costs.evidence(rows) for rows in believed}
    uses_draft, jitter = strategy != "lookup" and not name.endswith("-alone"), random.Random(0)

    def slowdown() -> float:
        return jitter.lognormvariate(-(noise**2) / 2, noise)

    return [
        target.costs.seconds(0)[0]
        * (len(one.answer) - 1)
        / simulate(
            one,
            settings,
            target._replace(believed=CostTable(believed, (0, 0), evidence, change=target.costs.change)),
            draft if uses_draft else None,
            slowdown,
        ).decode_seconds
        for one in recordings
        if len(one.answer) > 1
    ]


if __name__ == "__main__":
    app()
