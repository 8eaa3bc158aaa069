"""torch loads CUDA's solvers at their first use, and fails if a second thread arrives meanwhile."""

import threading
import time

loaded, _loading = threading.Event(), threading.Lock()


def load():
    if loaded.is_set():
        return
    if not _loading.acquire(blocking=False):
        raise RuntimeError("lazy wrapper should be called at most once")
    time.sleep(0.2)
    loaded.set()
    _loading.release()
