"""How often the gate is wrong about a rare class, on made-up scores whose true loss is known.

python -m benchmarks.gate [--trials N]
"""

from __future__ import annotations

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np

from servetune.accuracy.evidence import Evidence
from servetune.accuracy.rules import Answer, Rule
from servetune.accuracy.verdict import judge
from servetune.settings import GateSettings

SHARES = 0.005, 0.012, 0.05, 0.2, 0.5
LOOKS = 225, 500, 1000, 2000
"""The held-out rows at which a candidate is judged, until it is decided."""
_RULE = Rule(name="logits", kind="scores")
_USUAL_ERROR = 0.05


class Engine(NamedTuple):
    """Its margins are off by heavy-tailed noise, which on the rare class loses this share."""

    name: str
    loss: float


ENGINES = Engine("good", 0.001), Engine("fair", 0.01), Engine("bad", 0.1), Engine("ruinous", 0.4)


def margins(draw: np.random.Generator, rows: int) -> np.ndarray:
    """A trained classifier's: 5 logits on average, and 3% of them below 1."""
    return draw.gamma(2.5, 2.0, rows)


def errors(draw: np.random.Generator, rows: int) -> np.ndarray:
    return draw.standard_t(3, rows) - 0.5


def error_size(loss: float) -> float:
    draw = np.random.default_rng(0)
    margin, error = margins(draw, 10**6), errors(draw, 10**6)
    return float(np.quantile(np.where(error < 0, margin / -error, 1e9), loss))


def trial(draw: np.random.Generator, share: float, size: float) -> str:
    evidence, gate = Evidence(), GateSettings()
    for rows in np.diff([0, *LOOKS]):
        rare = draw.random(rows) < share
        before = margins(draw, rows)
        after = before + errors(draw, rows) * np.where(rare, size, _USUAL_ERROR)
        original, candidate = (
            np.outer(np.where(rare, m, -m), [-0.5, 0.5]) for m in (before, after)
        )
        evidence.add([_RULE], Answer([original]), [candidate])
        if (outcome := judge(evidence, gate).outcome) != "undecided":
            break
    return outcome


def rates(share: float, engine: Engine, trials: int) -> dict[str, float]:
    draw, size = np.random.default_rng([round(1000 * share), trials]), error_size(engine.loss)
    found = Counter(trial(draw, share, size) for _ in range(trials))
    return {outcome: found[outcome] / trials for outcome in ("pass", "undecided", "refuse")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    print("Passed / undecided / refused, in percent\n")
    print("| Share of the class |", " | ".join(f"Loses {e.loss:.1%}" for e in ENGINES), "|")
    print("|---" * (len(ENGINES) + 1) + "|")
    for share in SHARES:
        found = (rates(share, engine, trials).values() for engine in ENGINES)
        cells = (" / ".join(f"{100 * rate:g}" for rate in cell) for cell in found)
        print(f"| {share:.1%} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
