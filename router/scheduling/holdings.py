"""What each worker already has of one prompt, and what it would have to hold."""

from relay_protocol.requests import Image
from relay_protocol.views import Blocks
from router.scheduling.bookings import Bookings
from router.scheduling.kv_index import KvIndex, SwappedRun
from router.scheduling.prefix_index import HashedPrompt
from router.workers.registry import WorkerInfo

_NOTHING_SWAPPED = SwappedRun()


class Holdings:
    def __init__(self, index: KvIndex, bookings: Bookings, prompt: HashedPrompt) -> None:
        self.prompt, self._index, self._bookings = prompt, index, bookings
        self._resident = index.resident
        present, self.stored = index.overlaps(prompt)  # `stored` is what workers have reported.
        # A prompt that is priced again would find its own booking.
        pending = bookings.pending.overlaps([] if prompt.waited else prompt.hashes)
        # A transfer skips the blocks that are present, even if the worker cannot resume on them.
        self.cached = self._present = present.union(pending)
        if not prompt.groups.is_plain:
            # A prompt that has already passed the branch will leave no checkpoint or window there.
            self.cached = self.stored.union(pending.beyond(present).up_to(prompt.last_boundary))
        self._active = bookings.active.overlaps(prompt.hashes)

    def swapped(self, worker: WorkerInfo, cached: int) -> SwappedRun:
        cache = self._index.caches[worker]
        return cache.swapped_run(self.prompt, cached) if cache.swapped else _NOTHING_SWAPPED

    def swap_holders(self) -> int:
        """A bitmask of the workers whose swap may have what some cached prefix lacks to go on."""
        hashes, last_group, mask = self.prompt.hashes, self.prompt.groups.all[-1], 0
        for depth in {0, *(depth for depth, _ in self._present.levels)}:
            keys = hashes[depth : depth + 1]
            if depth and last_group.reach:
                keys.append(last_group.key(hashes[depth - 1]))
            for key in keys:
                mask |= self._index.swapped.holders(key)
        return mask

    def active_blocks(self, worker: WorkerInfo) -> int:
        """The blocks that the worker would hold with this request.

        Bookings omit output tokens, and reports omit just-routed prompts, so the larger is used.
        """
        blocks = worker.load.blocks if worker.load else Blocks()
        held = max(self._bookings.blocks(worker), blocks.in_use) + blocks.quarantined
        if worker.hello.pages(self.prompt.length):
            return held + worker.blocks_when_paged(self.prompt.blocks)
        shared = worker.groups.full * self._active.of(worker.index)
        return held + worker.groups.held(self.prompt.blocks) - shared

    def missing_blocks(self, worker: WorkerInfo) -> int:
        return self.prompt.blocks - self._present.of(worker.index)

    def lacks_adapter(self, worker: WorkerInfo) -> bool:
        adapter = self.prompt.adapter
        return adapter is not None and not self._resident.has(worker, adapter.key)

    def images_to_encode(self, worker: WorkerInfo, cached: int) -> list[Image]:
        """A worker needs an image's features unless its `cached` blocks cover the whole image."""
        tokens = min(cached * self.prompt.block_size, self.prompt.length - 1)
        uncovered = (image for image in self.prompt.images if image.stop > tokens)
        return [image for image in uncovered if not self._resident.has(worker, image.key)]
