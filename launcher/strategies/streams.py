"""Orders an engine's CUDA streams on the device, where the engine would make the host wait."""

from typing import Any

import torch


class JoinedStreams:
    """Makes an engine's streams, and stands in for its calls of `synchronize`.

    ZeRO synchronises after each backward pass only so that later kernels see its reductions. The
    streams can wait for each other instead, while the host queues the next pass. This is not
    enough for an engine that goes on to read host memory, as it does under offload.
    """

    def __init__(self) -> None:
        self._streams = [torch.cuda.default_stream()]

    def new(self, *args: Any, **kwargs: Any) -> torch.cuda.Stream:
        self._streams.append(stream := torch.cuda.Stream(*args, **kwargs))
        return self.non_blocking(stream)

    def non_blocking(self, stream: torch.cuda.Stream) -> torch.cuda.Stream:
        """This changes only the one Python object, and torch makes a new one for each caller."""
        vars(stream)["synchronize"] = self.join
        return stream

    def join(self, device: object = None) -> None:
        """What any stream is given from now on runs after all that they have been given so far."""
        current = torch.cuda.current_stream()
        for stream in self._streams:
            current.wait_stream(stream)
        for stream in self._streams:
            stream.wait_stream(current)
