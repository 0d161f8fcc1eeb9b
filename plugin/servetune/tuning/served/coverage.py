"""How much of the traffic that a route was built from it takes, and why not more."""

from __future__ import annotations

from collections import defaultdict

from servetune import backends
from servetune.store.manifests import ENOUGH_COVERAGE, Route
from servetune.store.records import Export
from servetune.traffic.layout import Shapes
from servetune.tuning.original.recording import Recording
from servetune.versions import zip_equal

_FEW_SIZES = "Bring inputs to a few sizes, or name a part of the module in servetune.modules."
_ODD_VALUES = "The others hold NaN, or values that the guards turn away. Check the preprocessing."


def with_coverage(route: Route, samples: Recording, export: Export) -> Route:
    mix = samples.mix()
    lost = defaultdict[str, float](float)
    for shapes, share in mix.items():
        if obstacle := _obstacle(route, export, shapes):
            lost[f"{obstacle}. {_FEW_SIZES}"] += share / sum(mix.values())
    odd = min(1.0, samples.absurd_share + samples.share_outside(route.envelope.limits))
    lost[_ODD_VALUES] = odd * (1 - sum(lost.values()))
    coverage = round(max(0.0, 1 - sum(lost.values())), 4)
    why = max(lost, key=lost.__getitem__) if coverage < ENOUGH_COVERAGE else ""
    return route.but(coverage=coverage, uncovered=why)


def _obstacle(route: Route, export: Export, shapes: Shapes) -> str | None:
    envelope, layout = route.envelope, route.envelope.layout
    if envelope.admits(shapes):
        only = route.padding if backends.get(route.backend).refuses_ranges() else None
        if only and not only.bucket(shapes):
            return f"{route.backend} takes only {len(only.buckets)} fixed shapes"
        return None
    wide = envelope.boxes[-1]
    ends = zip_equal(layout.shapes(wide.min), layout.shapes(wide.max))
    for name, shape, (least, most) in zip_equal(layout.inputs, shapes, ends):
        for dim, (size, low, high) in enumerate(zip_equal(shape, least, most)):
            if not low <= size <= high:
                if layout.inputs[name][dim] != export.asked.inputs[name][dim]:
                    return f"The export fixes axis {dim} of {name} at {low}"
                return (
                    f"The export is proved only for sizes {low} to {high} on axis {dim} of {name}"
                )
    if layout.sizes(shapes) is None:
        return "The export ties together sizes that differ in the others"
    return "The module takes another path at the others' sizes, and an export holds only one"
