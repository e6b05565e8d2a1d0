import threading
from contextlib import contextmanager


class Runtime:
    def __init__(self, device="auto", precision="exact", host="allow", threads=None, *, rewrites=True):
        self.lock = threading.RLock()

    @contextmanager
    def explaining(self):
        yield []

    def close(self):
        pass
