from contextlib import contextmanager


@contextmanager
def launched(config):
    from baton.controller.cluster import connected

    yield connected
