"""Who answered a worker's call on the GPU, and why."""

from collections import Counter

from servetune.backends.cuda.runner import CudaRunner


def loaded(worker):
    return worker.tuner.states[0].live.loaded


def serving(worker, precision=None, *, backend="tensorrt", captured=True):
    """The id of the engine that should answer. It has a graph for each bucket."""
    engine = worker.store.current().serving()
    route = engine.route(worker.tuner.states[0].id)
    runner, padding = loaded(worker).runner, route.padding
    assert loaded(worker).route.id == route.id and isinstance(runner, CudaRunner)
    assert (route.backend, route.precision) == (backend, precision or route.precision)
    for sizes in padding.buckets if padding else ():
        graph = runner.graphs[padding.layout.shapes(sizes)]
        assert graph.captured is not None or not captured, (graph.failure, runner._capturable)
    return engine.id


def turned_away(worker, call=None, **shape):
    """The reason for which the original answers a call."""
    state = worker.tuner.states[0]
    before = Counter(state.fallbacks)
    assert worker.check(call, **shape) == "original"
    (reason,) = Counter(state.fallbacks) - before
    return reason
