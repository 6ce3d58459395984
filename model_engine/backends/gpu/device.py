"""Every call to CUDA itself. Tests replace this one class, and run the rest on the CPU."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class GpuMemory(NamedTuple):
    """A reading of the GPU's memory, in bytes."""

    free: int  # on the whole GPU
    held: int  # by this process's allocator
    peak: int  # the maximum of `held` since `CudaDevice.empty_cache`


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.select()
        properties = torch.cuda.get_device_properties(device)
        self.name: str = properties.name
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.processors: int = properties.multi_processor_count
        self.capacity: int = properties.total_memory
        torch.set_float32_matmul_precision("highest")  # no TF32
        # CUDA IPC cannot export an expandable segment, and NIXL would quietly fall back to TCP.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        self._capture_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._graph_memory = torch.cuda.graph_pool_handle()
        # Destroying a graph frees its stream's cuBLAS workspace, which the other graphs still use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def select(self) -> None:
        """Make this the calling thread's current device, which is where Triton launches kernels."""
        torch.cuda.set_device(self.device)

    def start_triton(self) -> None:
        """Raise unless Triton is installed, and can build its binding to the driver."""
        from triton.runtime import driver

        driver.active.get_current_target()

    def limit_memory(self, allowed: int) -> None:
        """Limit the allocator. Past this many bytes it frees its cache, and then fails."""
        torch.cuda.set_per_process_memory_fraction(allowed / self.capacity, self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)

    def memory(self) -> GpuMemory:
        return GpuMemory(
            torch.cuda.mem_get_info(self.device)[0],
            torch.cuda.memory_reserved(self.device),
            torch.cuda.max_memory_reserved(self.device),
        )

    def send(self, source: Tensor, destination: Tensor) -> None:
        """Copy from the host without waiting. `source` may be changed as soon as this returns."""
        # torch reuses a pinned buffer only once the copies that read it have run.
        destination.copy_(source.pin_memory(), non_blocking=True)

    def fetch(self, tensor: Tensor) -> Tensor:
        """Start a copy to pinned host memory. Wait for a later `mark` before reading it."""
        return tensor.to("cpu", non_blocking=True)

    def mark(self) -> Callable[[], None]:
        """Record an event. The returned call waits for the work launched so far, and no other."""
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Capture the kernels that `work` launches. The returned call replays them in place."""
        stream, graph = self._capture_stream, torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # compiling, and cuBLAS's set-up for this stream, cannot be captured
        with torch.cuda.graph(graph, self._graph_memory, stream, "thread_local"):
            work()
        return graph.replay

    def release_graphs(self) -> None:
        """Call this once every replay has been dropped. `empty_cache` then frees their memory."""
        self._graphs.clear()
        gc.collect()
        # torch fails an assertion if a capture names a pool whose graphs have all gone.
        self._graph_memory = torch.cuda.graph_pool_handle()
