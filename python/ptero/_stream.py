"""An answer as an iterator."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from . import _native
from ._types import Answer, Token, read_answer

Work = Callable[[Callable[[int, str, str], None], _native.Cancel], str]


class Stream(Iterator[Token]):
    """The tokens of an answer, as they come. Closing or dropping it stops the answer."""

    def __init__(self, work: Work) -> None:
        events: SimpleQueue[Token | Answer | BaseException] = SimpleQueue()
        cancel = _native.Cancel()

        # This must not refer to `self`, or a dropped stream would live on.
        def produce() -> None:
            try:
                events.put(read_answer(work(lambda *token: events.put(Token(*token)), cancel)))
            except BaseException as error:
                events.put(error)

        self._events = events
        self._end: Answer | BaseException | None = None
        self._thread = threading.Thread(target=produce, name="ptero", daemon=True)
        self._thread.start()
        # This also runs at exit, so the thread has left the model before Python shuts down.
        self.close = weakref.finalize(self, _stop, cancel, self._thread)
        """Stops the answer, and waits until it has stopped."""

    def __next__(self) -> Token:
        if self._end is None:
            try:
                event = self._events.get()
            except KeyboardInterrupt:
                self.close()
                raise
            if isinstance(event, Token):
                return event
            self._end = event
        if isinstance(self._end, BaseException):
            raise self._end
        raise StopIteration

    @property
    def answer(self) -> Answer:
        """The whole answer. Reading this waits for its end."""
        for _ in self:
            pass
        assert isinstance(self._end, Answer)
        return self._end

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stop(cancel: _native.Cancel, thread: threading.Thread) -> None:
    cancel.cancel()
    # The garbage collector may call this on any thread, even on one that holds the model.
    if threading.current_thread().name != thread.name:
        thread.join()
