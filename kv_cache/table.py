"""One sequence's cache, in every group."""

from bisect import bisect_left
from itertools import chain, islice, zip_longest

from kv_cache import allocation
from kv_cache.allocation import Allocation
from kv_cache.group_table import GroupTable
from kv_cache.groups import CacheGroup
from kv_cache.hashes import PrefixHashes, blocks_for
from kv_cache.manager import CacheManager
from kv_cache.state_table import StateTable
from relay_protocol.messages import Keep

# A chat's next turn may lack this many of a prompt's last tokens, such as an empty thinking span.
_DROPPED_TOKENS = 4


class BlockTable:
    """It holds its groups' blocks and states until `detach` is called.

    A window's old blocks and a state's old values are kept longer near an *anchor*, a position at
    which a later prompt is likely to resume. The anchors are where this sequence resumed, where it
    branches from another, and the end of its prompt.
    """

    __slots__ = (
        *("_anchors", "_branch", "_cache", "_matched", "_prompt_blocks", "_restoring", "_size"),
        *("blocks", "groups", "has_copies", "hashes", "keep", "states"),
    )

    def __init__(self, cache: CacheManager, hashes: PrefixHashes) -> None:
        self._cache, self._size, self.hashes = cache, cache.block_size, hashes
        self._anchors: set[int] = set()
        self.groups = [GroupTable(group, cache.blocks) for group in cache.groups.paged]
        self.states: StateTable | None = None
        if state := cache.groups.state:
            self.states = StateTable(cache, lambda at: state.key(hashes.at(at)), self._anchors)
        # An engine reads this list: each group's first block, then each one's second, and so on.
        self.blocks: list[int] = []
        self.has_copies = False
        self.keep, self._prompt_blocks = Keep(), len(hashes.tokens) // cache.block_size
        self._matched = 0  # leading blocks that the first group is known to have had cached
        self._branch = 0  # the boundary at which it parts from the sequences that computed those
        self._restoring = 0  # the position that it will start from once the swap has finished

    @property
    def capacity(self) -> int:
        """The tokens that every group has blocks for."""
        return len(self.blocks) // len(self.groups) * self._size

    @property
    def held(self) -> list[int]:
        """Blocks are in order of position, so that releasing them keeps the longest prefix."""
        by_position = zip_longest(*([None] * x.first + x.blocks[x.first :] for x in self.groups))
        blocks = [*chain(*by_position), *(table.copy_source for table in self.groups)]
        return [block for block in blocks if block is not None] + self._held_states()

    @property
    def is_ready(self) -> bool:
        """False while the swap is copying to or from one of the table's private blocks."""
        if not (copying := self._cache.copying.keys()):
            return True
        private = [table.blocks[table.published :] for table in self.groups]
        return all(map(copying.isdisjoint, [*private, self._held_states()]))

    @property
    def claims(self) -> set[int]:
        """What the sequence is about to compute that others could reuse: a block, and a branch."""
        if self.has_copies or not self.blocks:  # It may have ended with a chunk still in flight.
            return set()
        computed, hashes = self.groups[0].published, self.hashes.blocks
        unmatched = max(computed, self._matched)
        claims = set(hashes[unmatched : unmatched + 1])
        if self._branch > computed:
            claims.add(hashes[self._branch - 1])
        return claims

    def of_group(self, group: CacheGroup) -> list[int]:
        """A copy of one group's table. For the state, that is the slot of the newest."""
        if self.states and group.number == len(self.groups):
            return [*self.states.slots.values()][-1:]
        return list(self.groups[group.number].blocks)

    # Opening

    def plan_compute(self, room: int, reusable: int) -> Allocation:
        length = self.hashes.update()
        return allocation.plan_compute(self._cache, self.hashes, length, room, reusable)

    def plan_receive(self) -> Allocation:
        cache, length = self._cache, self.hashes.update()
        return allocation.plan_receive(cache, self.hashes, length, 1, cache.is_available)

    def shortfall(self, plan: Allocation) -> int:
        """How many more blocks must be free before the table can open."""
        return self._cache.blocks.shortfall(plan.fresh, plan.keys)

    def state_shortfall(self, plan: Allocation) -> int:
        """The same for state slots."""
        if self.states is None:
            return 0
        return self._cache.states.shortfall(plan.fresh_states, plan.checkpoint)

    def open(self, plan: Allocation, spare: int = 0) -> int | None:
        """Take the plan's blocks, if `spare` would stay free. Returns how many tokens are cached.

        That is 0 while the swap restores some of them. `catch_up` then gives the number.
        """
        cache, keys = self._cache, plan.keys
        if self.states and not cache.states.can_take(plan.fresh_states, plan.checkpoint):
            return None
        is_resident = all(map(cache.is_cached, [*keys, *plan.checkpoint]))
        if (blocks := cache.blocks.take(plan.fresh, keys, spare)) is None:
            return None
        cached, fresh = iter(blocks), iter(blocks[len(keys) :])
        for table, run in zip(self.groups, plan.runs, strict=True):
            parts = list(islice(cached, len(run.keys))), list(islice(fresh, run.fresh))
            table.open(run.first, *parts, plan.redoes_last)
        self.has_copies, self._matched = plan.redoes_last, plan.matched
        self._restoring = 0 if is_resident or plan.is_received else plan.position
        self._set_anchors(plan.position, plan.matched)
        if self.states:
            slots = cache.states.take(plan.fresh_states, plan.checkpoint)
            assert slots is not None
            self.states.open(plan.position, slots)
        self._list_blocks_anew()
        return 0 if self._restoring else plan.position

    def open_as_fork(self, parent: "BlockTable", length: int) -> bool:
        """Share the full blocks of `parent`'s first `length` tokens, and copy the partial one."""
        full, partial = divmod(length, self._size)
        self.hashes.blocks = parent.hashes.blocks[:full]
        if parent.states and not parent.states.freeze(length):
            return False
        if self.open(self._plan_fork(length)) is None:
            return False
        if partial:
            self.has_copies = True
            for table, parents in zip(self.groups, parent.groups, strict=True):
                table.copy_source = parents.blocks[full]
                self._cache.hold([table.copy_source])
        return True

    def missing(self, length: int) -> list[list[int]]:
        """Where a transfer of `length` tokens must write, by group. The table must be ready."""
        stop = blocks_for(length, self._size)
        missing = [table.blocks[table.find_published() : stop] for table in self.groups]
        if self.states:
            slot = self.states.slots[length]
            missing.append([] if self._cache.states.is_published(slot) else [slot])
        return missing

    # Computing

    def catch_up(self, computed: int) -> int:
        """Use what was cached or restored since the table opened. Returns the new `computed`.

        No step in flight may have a row of this table, because its own blocks are released.
        """
        if self._restoring:
            if not self.is_ready:
                return computed
            computed = self._finish_restore()
        cache, hashes, length = self._cache, self.hashes, len(self.hashes.tokens)
        if computed >= length - 1:
            return computed
        first, has = self.groups[0], cache.is_cached
        known, limit = max(self._matched, first.published), cache.groups.last_boundary(length)
        self._matched = allocation.leading_run(first.group, hashes, known, limit, has)
        if (target := min(self._matched, limit)) * self._size <= computed:
            return computed
        # The search is repeated only if the match has grown, or the last group has now reached it.
        if self._matched > known or has(cache.groups.all[-1].key(hashes.blocks[target - 1])):
            boundary = allocation.resume_point(cache, hashes, target, has, first.published)
            if boundary * self._size > computed:
                computed = self._skip_to(boundary)
            self._set_anchors(boundary * self._size, target)
            if self.states:
                self.states.adjust_spares()
        return computed

    def share_prefix_with(self, other: "BlockTable") -> None:
        """Add an anchor where the two prompts part, because `other` waits to resume there."""
        ours, theirs = self.hashes.blocks, other.hashes.blocks
        limit = min(len(ours), (len(other.hashes.tokens) - 1) // self._size)
        common = bisect_left(range(limit), True, key=lambda at: ours[at] != theirs[at])
        self._anchors.add(common * self._size)
        if self.states:
            self.states.adjust_spares()

    def grow_to(self, length: int, spare: int = 0) -> bool:
        """Allocate blocks for `length` tokens, unless fewer than `spare` would stay free."""
        if length <= self.capacity:
            return True
        counts = [max(0, blocks_for(length, self._size) - len(x.blocks)) for x in self.groups]
        if (taken := self._cache.blocks.take(sum(counts), spare=spare)) is None:
            return False
        fresh = iter(taken)
        for table, count in zip(self.groups, counts, strict=True):
            table.blocks += islice(fresh, count)
        self._list_new_blocks()
        return True

    def room_for_drafts(self, start: int, wanted: int, spare: int) -> int:
        """Make room for drafts after the decode row at `start`. Returns how many it can take."""
        if not self.grow_to(start + 1 + wanted, spare):
            wanted = self.capacity - start - 1
        if self.states:
            wanted = self.states.room_for_drafts(start, wanted)
        return wanted if self.is_ready else 0

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, destination) copies that are due. The caller must release the sources."""
        copies, self.has_copies = [], False
        for table in self.groups:
            if table.copy_source is not None:
                copies.append((table.copy_source, table.blocks[table.published]))
                table.copy_source = None
        return copies

    def publish(self, computed: int) -> None:
        """Cache what the first `computed` tokens fill, and release what no later row will read."""
        boundary = computed // self._size
        if boundary > len(self.hashes.blocks):
            self.hashes.update()
        for table in self.groups:
            if boundary > table.published or table.group.first(boundary) > table.first:
                anchors = [position // self._size for position in self._anchors]
                table.publish(self.hashes.blocks, boundary, anchors)
        if self.states:
            self.states.publish(computed)

    def rank_by(self, keep: Keep) -> None:
        """Windows and states can resume only at the anchors, which they have released by now."""
        if not keep.prompt:
            return
        anchors = () if self._cache.groups.is_plain else self._anchors
        for boundary in sorted({self._prompt_blocks, *(at // self._size for at in anchors)}):
            self._cache.keep(self.hashes.blocks[:boundary], keep.prompt)
        self._cache.keep(self.hashes.blocks, keep.reply)

    def detach(self) -> list[int]:
        """Empty the table. The caller must release the ids that this returns."""
        held = self.held
        self.rank_by(self.keep)
        for table in self.groups:
            table.clear()
        if self.states:
            self.states.clear()
        self._anchors.clear()
        self.blocks, self.has_copies = [], False
        self._matched = self._branch = self._restoring = 0
        return held

    def _plan_fork(self, length: int) -> Allocation:
        return allocation.plan_resume(self._cache, self.hashes, length, length + 1)

    def _held_states(self) -> list[int]:
        return self.states.held if self.states else []

    def _finish_restore(self) -> int:
        """If anything came back damaged, start again from what the prefix cache now has."""
        position, self._restoring = self._restoring, 0
        has_blocks = all(x.find_published() * self._size >= position for x in self.groups)
        has_state = not self.states or self._cache.states.is_published(self.states.slots[position])
        if has_blocks and has_state:
            return position
        self._cache.blocks.release(self._cache.blocks.own(self.held))
        for table in self.groups:
            table.clear()
        if self.states:
            self.states.skip_to(0)
        self.blocks, self._matched = [], 0
        return 0

    def _skip_to(self, boundary: int) -> int:
        position = boundary * self._size
        self.has_copies = position == len(self.hashes.tokens)  # The last token is computed again.
        for table in self.groups:
            table.skip_to(self.hashes.blocks, boundary, self.has_copies)
        if self.states:
            self.states.skip_to(position)
        self._list_blocks_anew()
        return position - self.has_copies

    def _set_anchors(self, resumed: int, branch: int) -> None:
        size, length = self._size, len(self.hashes.tokens)
        prompt_ends = ((length - dropped) // size * size for dropped in (1, _DROPPED_TOKENS))
        self._anchors.discard(self._branch * size)
        self._anchors.update((resumed, branch * size, *prompt_ends))
        self._branch = branch

    def _list_blocks_anew(self) -> None:
        """This makes a new list, because an engine assumes that a list it has seen only grows."""
        self.blocks = []
        self._list_new_blocks()

    def _list_new_blocks(self) -> None:
        listed = len(self.blocks) // len(self.groups)
        by_position = zip(*(table.blocks[listed:] for table in self.groups), strict=False)
        self.blocks += [block for blocks in by_position for block in blocks]
