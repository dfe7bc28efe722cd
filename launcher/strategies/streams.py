"""Replaces the host synchronisations of DeepSpeed and ColossalAI by waits between CUDA streams."""

from typing import Any

import torch


class JoinedStreams:
    """Creates an engine's CUDA streams, and replaces its calls of `synchronize`.

    ZeRO synchronises after each backward pass only so that later kernels see its reductions. The
    streams can wait for each other instead, while the host queues the next pass. This is not enough
    for an engine that goes on to read host memory, as it does under offload.
    """

    def __init__(self) -> None:
        self._streams = [torch.cuda.default_stream()]

    def new(self, *args: Any, **kwargs: Any) -> torch.cuda.Stream:
        self._streams.append(stream := torch.cuda.Stream(*args, **kwargs))
        return self.non_blocking(stream)

    def non_blocking(self, stream: torch.cuda.Stream) -> torch.cuda.Stream:
        """Make the stream's `synchronize` call `join`.

        This patches only the one Python object, and torch makes a new one for each caller.
        """
        vars(stream)["synchronize"] = self.join
        return stream

    def join(self, device: object = None) -> None:
        """Make all later work on any stream wait for all that the streams have queued so far."""
        current = torch.cuda.current_stream()
        for stream in self._streams:
            current.wait_stream(stream)
        for stream in self._streams:
            stream.wait_stream(current)
