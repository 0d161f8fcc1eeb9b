"""Whether a candidate for a step or an encoder keeps whole greedy outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from servetune.accuracy.evidence import Evidence
from servetune.accuracy.verdict import DECISIVE_ROWS, DECISIVE_SEQUENCES, Verdict
from servetune.backends.runner import Declined
from servetune.errors import one_line
from servetune.model import structure
from servetune.model.answers import rows_first
from servetune.model.decoding import DecodingStep
from servetune.model.memory import is_out_of_memory
from servetune.model.route import LoadedRoute
from servetune.tuning.original.decoder import Decoder
from servetune.tuning.original.module import Original
from servetune.tuning.original.samples import Call, Samples

_FEWEST = 8
# Longer ones would reach past the usual end, where a text repeats itself and nothing changes it.
_CONTINUATION = 4
_MOST = 4 * DECISIVE_SEQUENCES
_SHORTEST = 1 / 3  # of the usual output


def add_sequences(
    samples: Samples,
    route: LoadedRoute,
    evidence: Evidence,
    judged: set[int],
    judge: Callable[[], Verdict],
    serving: bool,
) -> None:
    """Until the verdict is clear, or the held-out rows run out.

    One that is `serving` gets too few for the estimate to decide: only a bound withdraws it.
    """
    original = samples.original
    if not isinstance(original, Original):
        return
    starts = _starts(samples, judged)
    kept: Iterator[bool]
    if isinstance(step := original.module, DecodingStep):
        tokens = itertools.chain.from_iterable(
            _continued(samples, original, step, route, evidence, start.inputs) for start in starts
        )
        # A recorded step lies anywhere in its sequence, so steps are joined into usual runs.
        kept = map(all, zip(*[tokens] * max(1, round(samples.steps))))
    elif samples.decoder:
        kept = _decoded(samples, samples.decoder, route, starts)
    else:
        return
    tally = evidence.sequences()
    while tally.rows < (DECISIVE_SEQUENCES // 2 if serving else _MOST) and not evidence.fault:
        if tally.rows >= _FEWEST and judge().outcome != "undecided":
            break
        if tally.rows >= DECISIVE_SEQUENCES and evidence.rows >= DECISIVE_ROWS:
            break
        if (same := next(kept, None)) is None:
            break
        evidence.add_sequence(same)


class _Start(NamedTuple):
    call: Call
    row: int

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor[self.row : self.row + 1] for tensor in self.call.inputs]


def _starts(samples: Samples, judged: set[int]) -> Iterator[_Start]:
    """Held-out rows that no sequence has started from."""
    for call in samples.calls:
        for row, key in enumerate(call.hashes if call.typical else ()):
            if samples.holds_out(key) and ~key not in judged:
                judged.add(~key)
                yield _Start(call, row)


def why_unjudged(samples: Samples, decoder: Decoder) -> str | None:
    """Why the decoder's outputs would say nothing of an encoder's engine."""
    starts = itertools.islice(_starts(samples, set()), _FEWEST)
    try:
        outputs = [tokens for start in starts if (tokens := _expected(samples, decoder, start))]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"the gate needs generate to run on the encoder's states alone ({one_line(error)})"
    is_short = sum(map(len, outputs)) < _SHORTEST * samples.steps * len(outputs)
    if is_short or len(set(map(tuple, outputs))) < 2:
        return "without your prompt, the decoder's outputs are too short or too alike to judge by"
    return None


def _decoded(
    samples: Samples, decoder: Decoder, route: LoadedRoute, starts: Iterable[_Start]
) -> Iterator[bool]:
    """Whether the decoder makes the same of an encoder's engine as of the encoder."""
    for start in starts:
        try:
            states = route(samples.on_device(start.inputs))[0]
        except Declined:
            continue
        if expected := _expected(samples, decoder, start):
            yield decoder.greedy(states, start.inputs) == expected


def _expected(samples: Samples, decoder: Decoder, start: _Start) -> list[int]:
    key = start.call.hashes[start.row]
    if key not in decoder.expected and (outputs := samples.reference(start.call)):
        decoder.expected[key] = decoder.greedy(outputs[0][start.row][None], start.inputs)
    return decoder.expected.get(key, [])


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
