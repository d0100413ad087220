"""The main function of a worker process."""

import ctypes
import dataclasses
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import Any

import numpy as np

from input_pipeline import activity, memory
from input_pipeline.delivery.channel import Channel, new_memory
from input_pipeline.errors import ConfigError
from input_pipeline.records import Array
from input_pipeline.storage import objects

_PR_SET_PDEATHSIG = 1
_SHARED_FROM = 256 << 10  # Smaller arrays are copied, so keeping one does not pin a whole block.


def main(descriptor: int, parent: int) -> None:
    """Serves steps until the parent hangs up or dies."""
    if sys.platform == "linux":  # This works even while a stuck record holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent:
        try:
            _serve(Channel(socket.socket(fileno=descriptor)))
        except (EOFError, ConnectionError):
            return


def _serve(channel: Channel) -> None:
    board, pickled = activity.new_board(channel.receive_memory()), channel.receive()
    from input_pipeline.delivery.workers import LocalWorker

    worker = None
    blocks: dict[int, Array] = {}
    while True:
        step, block, dropped = channel.receive()
        for key in dropped:
            del blocks[key]
        try:
            worker = worker or LocalWorker(_unpickle(pickled), board)
            before = objects.BYTES.value
            data, buffers = _pickle(
                dataclasses.replace(worker.load(step), fetched=objects.BYTES.value - before)
            )
        except BaseException as error:
            channel.send(_portable(error))
        else:
            _reply(channel, data, buffers, blocks, block)
            del buffers


def _reply(
    channel: Channel, data: bytes, buffers: list[Array], blocks: dict[int, Array], key: int
) -> None:
    spans, size = [], 0
    for buffer in buffers:
        spans.append((size, size + len(buffer)))
        size += len(buffer) + -len(buffer) % memory.ALIGNMENT
    descriptor = None
    if key not in blocks or len(blocks[key]) < size:
        # Spare room lets batches of other shapes reuse it. Untouched pages cost nothing.
        blocks[key], descriptor = new_memory(2 * size + memory.ALIGNMENT)
    for buffer, (start, stop) in zip(buffers, spans, strict=True):
        blocks[key][start:stop] = buffer
    channel.send((data, spans, descriptor is not None))
    if descriptor is not None:
        channel.send_memory(descriptor)


def _unpickle(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise ConfigError(
            f"A worker process cannot load your source, tokenizer or transforms ({error!r}). "
            "Define them in a module that it can import, or set loader.processes=0."
        ) from error


def _pickle(value: Any) -> tuple[bytes, list[Array]]:
    large = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _SHARED_FROM:
            return True
        large.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    return pickle.dumps(value, 5, buffer_callback=keep_inside), large


def _portable(error: BaseException) -> BaseException:
    """Returns `error`, or a stand-in if it does not survive pickling, with its traceback."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a worker process:\n{trace}")
    return copy
