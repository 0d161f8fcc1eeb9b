"""Whether a decoding step's candidate keeps whole greedy outputs, which one token can change."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from servetune.accuracy.evidence import Evidence
from servetune.accuracy.verdict import DECISIVE_ROWS, DECISIVE_SEQUENCES, Verdict
from servetune.backends.runner import Declined
from servetune.model import structure
from servetune.model.answers import rows_first
from servetune.model.decoding import DecodingStep
from servetune.model.route import LoadedRoute
from servetune.tuning.original.module import Original
from servetune.tuning.original.samples import Samples

_FEWEST = 8
# Longer ones would reach past the usual end, where a text repeats itself and nothing changes it.
_CONTINUATION = 4
_MOST = 4 * DECISIVE_SEQUENCES


def add_sequences(
    samples: Samples,
    route: LoadedRoute,
    evidence: Evidence,
    judged: set[int],
    judge: Callable[[], Verdict],
    serving: bool,
) -> None:
    """Until the verdict is clear, or the held-out rows run out.

    A recorded step lies anywhere in its sequence, so steps are joined into runs of usual length.
    One that is `serving` gets too few for the estimate to decide: only a bound withdraws it.
    """
    original = samples.original
    if not (isinstance(original, Original) and isinstance(step := original.module, DecodingStep)):
        return
    tally, length = evidence.sequences(), max(1, round(samples.steps))
    kept = itertools.chain.from_iterable(
        _continued(samples, original, step, route, evidence, start)
        for start in _starts(samples, judged)
    )
    while tally.rows < (DECISIVE_SEQUENCES // 2 if serving else _MOST) and not evidence.fault:
        if tally.rows >= _FEWEST and judge().outcome != "undecided":
            break
        if tally.rows >= DECISIVE_SEQUENCES and evidence.rows >= DECISIVE_ROWS:
            break
        if len(run := list(itertools.islice(kept, length))) < length:
            break
        evidence.add_sequence(all(run))


def _starts(samples: Samples, judged: set[int]) -> Iterator[list[Tensor]]:
    """Held-out rows that no sequence has started from, each as a call."""
    for call in samples.calls:
        for row, key in enumerate(call.hashes if call.typical else ()):
            if samples.holds_out(key) and ~key not in judged:
                judged.add(~key)
                yield [tensor[row : row + 1] for tensor in call.inputs]


def _continued(
    samples: Samples,
    original: Original,
    step: DecodingStep,
    route: LoadedRoute,
    evidence: Evidence,
    start: list[Tensor],
) -> Iterator[bool]:
    """Whether each token is the original's. Both go on with that one, each from its own cache."""
    theirs = ours = structure.build(original.arguments, iter(start))[1]
    for number in range(_CONTINUATION):
        try:
            expected = original(inputs := _tensors(theirs))
            found = [tensor.cpu() for tensor in route(samples.on_device(_tensors(ours)))]
        except (Declined, IndexError, RuntimeError):  # as past the last position
            return
        if number:
            answer = samples.answer(inputs, expected)
            evidence.add(samples.outputs.rules, answer, rows_first(found, samples.outputs.batched))
        token = expected[0].argmax(-1)
        yield bool(found[0].argmax(-1) == token)
        if int(token) in step.ends:
            return
        theirs = step.following(theirs, expected[1], token)
        ours = step.following(ours, found[1], token)


def _tensors(kwargs: Mapping[str, Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    structure.flatten_call((), dict(kwargs), tensors)
    return tensors
