"""The parent's side of a worker process.

A worker is a fresh interpreter that never imports the user's script, so the script needs no
`__main__` guard, and nothing of JAX's threads or devices is inherited.
"""

import collections
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from input_pipeline import activity, memory
from input_pipeline.delivery.channel import Channel, new_memory
from input_pipeline.delivery.workers import Loaded
from input_pipeline.errors import DataError
from input_pipeline.records import Array
from input_pipeline.storage import objects

_BOOT = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv[1]); "
    "from input_pipeline.delivery import child; child.main(*arguments)"
)
_MAX_IDLE_BLOCKS = 2
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class ProcessWorker:
    """Loads in a process of its own, which dies with the thread that first calls `load`."""

    def __init__(self, pickled: bytes, whereabouts: Callable[[memoryview], str]) -> None:
        self._pickled, self._whereabouts = pickled, whereabouts
        self.board = activity.new_board()
        self._child: _Child | None = None
        self._interrupted = False

    def load(self, step: int) -> Loaded:
        """Loads a step. If the process dies, a new one has one more try."""
        for _ in range(2):
            try:
                if self._child is None:
                    self._child = _Child()
                    self.board = self._child.board
                    self._child.begin(self._pickled)
                if self._interrupted:
                    raise activity.CancelledError
                reply = self._child.request(step)
            except (EOFError, ConnectionError):
                where, how = self._whereabouts(self.board), self._end()
                if self._interrupted:
                    raise activity.CancelledError from None
                continue
            if isinstance(reply, BaseException):
                raise reply
            objects.BYTES.add(reply.fetched)
            return reply
        raise DataError(
            f"A worker process died twice ({how}) at {where}. "
            "Check that record and that stage, and whether memory ran out."
        )

    def interrupt(self) -> None:
        self._interrupted = True
        if child := self._child:
            child.process.kill()

    def close(self) -> None:
        self._end()

    def _end(self) -> str:
        child, self._child, self.board = self._child, None, activity.new_board()
        return child.end() if child else ""


class _Child:
    """One process, and the blocks of shared memory that its batches arrive in."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        self._channel = Channel(ours)
        with theirs:
            arguments = json.dumps([list(map(str, sys.path)), theirs.fileno(), os.getpid()])
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**dict.fromkeys(_THREAD_POOLS, "1"), **os.environ, "JAX_PLATFORMS": "cpu"},
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        shared, self._board_descriptor = new_memory(activity.BOARD_BYTES)
        self.board = activity.new_board(shared)
        self._blocks: dict[int, Array] = {}
        self._idle: collections.deque[int] = collections.deque()
        self._keys = itertools.count()

    def begin(self, pickled: bytes) -> None:
        self._channel.send_memory(self._board_descriptor)
        self._channel.send(pickled)

    def request(self, step: int) -> Loaded | BaseException:
        idle = self._idle
        key = idle.pop() if idle else next(self._keys)
        dropped = [idle.popleft() for _ in range(len(idle) - _MAX_IDLE_BLOCKS)]
        for old in dropped:
            del self._blocks[old]
        self._channel.send((step, key, dropped))
        reply = self._channel.receive()
        if isinstance(reply, BaseException):
            if key in self._blocks:
                idle.append(key)
            return reply
        data, spans, is_new = reply
        if is_new:
            self._blocks[key] = self._channel.receive_memory()
        lent = memory.lend(self._blocks[key], lambda _: idle.append(key))
        loaded: Loaded = pickle.loads(data, buffers=[lent[start:stop] for start, stop in spans])
        return loaded

    def end(self) -> str:
        """Ends the process if it still runs, and says how it ended."""
        self.process.kill()
        code = self.process.wait()
        self._channel.close()
        return f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"
