"""What the Python applications share. Orders.java and orders.js do the same.

Workers 0 and 1 insert ten rows a second. Worker 2 inserts one, and then waits on a long query. Each takes a connection
from the pool for every statement, and tries again after an error. The pool's other connections are idle.
"""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

URI = os.environ["DATABASE_URL"]
WORKERS = 3
PAUSE_SECONDS = 0.1
LONG_QUERY = "SELECT pg_sleep(600)"


def inserts(worker: int) -> Iterator[tuple[str, str]]:
    """Each row's key, and its statement. A key is never tried twice, since a failed insert may have been stored."""
    for number in itertools.count():
        key = f"{os.environ['WRITER']}/{worker}/{number}"
        yield key, f"INSERT INTO orders VALUES ('{key}')"


def say(line: str) -> None:
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def acknowledge(key: str) -> None:
    say(f"committed {key} {time.time_ns() // 1000}")


def run_threads(execute: Callable[[str], None], failure: type[Exception]) -> None:
    def work(worker: int) -> None:
        for key, insert in inserts(worker):
            try:
                execute(insert)
                acknowledge(key)
                if worker == WORKERS - 1:
                    execute(LONG_QUERY)
            except failure as error:
                say(f"failed {error!r}")
            time.sleep(PAUSE_SECONDS)

    for worker in range(WORKERS):
        threading.Thread(target=work, args=(worker,)).start()
