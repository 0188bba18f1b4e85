"""Limit the time that a server's answer takes. MLflow's own timeout starts anew with each byte that arrives."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any


class Deadlined:
    """Stands in for `client`. A call may take `each` seconds, and none starts after `total` seconds."""

    def __init__(self, client: object, each: float, total: float) -> None:
        self._client, self._each, self._total, self._made = client, each, total, time.monotonic()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        if not callable(found):
            return found
        return lambda *arguments, **options: self._call(lambda: found(*arguments, **options))

    def _call(self, call: Callable[[], object]) -> object:
        if time.monotonic() - self._made > self._total:
            raise TimeoutError(f"the server is slow, and {self._total:g} s were not enough")
        answer = Future[object]()

        def ask() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()  # an executor's thread would be waited for at exit
        if not wait([answer], self._each).done:
            raise TimeoutError(f"no whole answer in {self._each:g} s")
        return answer.result()
