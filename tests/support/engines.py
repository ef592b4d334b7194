"""The only place where tests reach inside a model."""


def thread_of(model):
    return model._thread


def engine_of(model):
    return model._thread.engine


def backend_of(model):
    return model.runner.backend


def pool_memory_of(model):
    return model.runner.backend.caches._memory.values()


def loader_of(model):
    return model._loader


def wait_until_idle(model):
    """Waits for the engine's thread to end, which it does when it has no work."""
    if thread := model._thread._thread:
        thread.join(60)
        assert not thread.is_alive()


def _wait_until(model, is_so):
    changed = model._thread._changed
    with changed:
        assert changed.wait_for(lambda: is_so(model._thread), 60)


def wait_until_pausing(model):
    """Waits until some thread asks for a pause, which then waits for the step in hand."""
    _wait_until(model, lambda thread: thread._pauses)


def wait_until_closing(model):
    """Waits until some thread calls `close`, which then waits for the step in hand."""
    _wait_until(model, lambda thread: not thread.is_alive)


def wait_for_an_arrival(model):
    """From inside a step, waits until some thread has submitted a request."""
    _wait_until(model, lambda thread: thread._arrivals)
