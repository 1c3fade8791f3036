"""Buffers between the executor's thread and a node's main loop."""

from collections import deque
from collections.abc import Callable
from threading import Condition
from typing import Any

from endo_nav.ingest.messages import get_stamp_ns
from endo_nav.nodes.transport.conversions import get_serialized_stamp_ns

_MAX_INCOMPLETE_COUNT = 12


class DropOldestQueue[Item]:
    """A thread-safe queue that drops its oldest item when it is full."""

    def __init__(self, max_size: int = 1) -> None:
        self._items: deque[Item] = deque(maxlen=max_size)
        self._condition = Condition()

    def put_item(self, item: Item) -> None:
        with self._condition:
            self._items.append(item)
            self._condition.notify()

    def pop_item(self, timeout_s: float) -> Item | None:
        """Return the oldest item, or None if there is none within `timeout_s`."""
        with self._condition:
            has_item = self._condition.wait_for(lambda: self._items, timeout_s)
            return self._items.popleft() if has_item else None


type MessageSet = dict[str, Any]


class StampSynchronizer:
    """Collects named parts that have the same stamp, and passes on each complete set."""

    def __init__(
        self,
        is_complete: Callable[[MessageSet], bool],
        on_complete: Callable[[int, MessageSet], None],
    ) -> None:
        self._is_complete = is_complete
        self._on_complete = on_complete
        self._incomplete_sets: dict[int, MessageSet] = {}

    def add_message(self, name: str, message: Any) -> None:
        """Add a message that has a header. It may be serialized."""
        is_serialized = isinstance(message, bytes)
        stamp_ns = get_serialized_stamp_ns(message) if is_serialized else get_stamp_ns(message)
        self.add_part(name, stamp_ns, message)

    def add_part(self, name: str, stamp_ns: int, part: Any) -> None:
        parts = self._incomplete_sets.setdefault(stamp_ns, {})
        parts[name] = part
        if self._is_complete(parts):
            self._on_complete(stamp_ns, self._incomplete_sets.pop(stamp_ns))
        elif len(self._incomplete_sets) > _MAX_INCOMPLETE_COUNT:
            del self._incomplete_sets[next(iter(self._incomplete_sets))]
