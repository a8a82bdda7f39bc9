"""From a kernel's address to the host's, in compiled code: the twin of `resolve` and `StagedRegion.touch`.

This is the only place where compiled code makes a host address from the kernel's data, and each is checked first.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lanewise.sim.address_map import LOCAL_START, generic_start
from lanewise.sim.engine.staging import COPIED, PAGE
from lanewise.sim.llvm.code import WORD, Code, Variable
from lanewise.sim.llvm.operations import any_of, intrinsic, where
from lanewise.sim.llvm.values import Value
from lanewise.specs.architectures import WARP_SIZE, Architecture

from .context import ADDRESSES, DATA, WORD_BYTES, Context, Opened, Reason

LANES = np.arange(WARP_SIZE, dtype=np.int64)
_EVERY_LANE = (1 << WARP_SIZE) - 1
_PAGE_BITS = PAGE.bit_length() - 1
_OPENED_BYTES = WORD_BYTES * len(Opened)


def field(base: Value, name: Any) -> Value:
    return base.code.load(base + name.offset)


def fixed(context: Value, name: Context) -> Value:
    """A field that stays as it is while compiled code runs."""
    return context.code.once(name, lambda: field(context, name))


def mask_of(bits: Value) -> Value:
    return bits.astype(np.uint32).recast(bool)


def bits_of(mask: Value) -> Value:
    return mask.spread(WARP_SIZE).recast(np.uint32)


def _fits(offset: Value, size: int, limit: Value) -> Value:
    """Whether it is a multiple of `size`, and that many bytes lie below `limit`. Odd bits are turned to the top."""
    shift, bits = size.bit_length() - 1, offset.view(np.uint64)
    turned = intrinsic("fshr", bits, bits, offset.code.value(shift, np.uint64))
    return turned < (limit >> shift).view(np.uint64)


@dataclass(frozen=True)
class Reach:
    """A kind of access. Its functions are compiled when first needed."""

    arch: Architecture
    space: str  # as PTX writes it, or "generic"
    writes: bool
    size: int

    def _call(self, body: Any, context: Value, *arguments: Any) -> Value:
        name = f"{body.__name__}.{self.arch}.{self.space.replace(':', '')}.{int(self.writes)}.{self.size}"
        return context.code.call(name, partial(body, self), context, *arguments)

    @property
    def is_fixed(self) -> bool:
        return self.space not in ("global", "generic")

    def in_fixed(self, context: Value, top: Value, lane: Value, address: Value) -> tuple[Value, Value]:
        """The host's address in a space other than global, and whether it is good."""
        kept = fixed(context, Context.SHARED_BITS) if self.space in ("shared", "shared::cta") else 0xFFFFFFFF
        return self._in_space(self.space, context, top, lane, address & kept)

    def _in_space(self, space: str, context: Value, top: Value, lane: Value, place: Value) -> tuple[Value, Value]:
        if space.startswith("shared"):
            size = Context.CLUSTER_SIZE if space == "shared::cluster" else Context.SHARED_SIZE
            base, limit = fixed(context, Context.SHARED), fixed(context, size)
            offset = place - fixed(context, Context.SHARED_START)
        elif space == "local":
            base, limit = fixed(context, Context.LOCAL) + lane * fixed(context, Context.LOCAL_SIZE), top
            offset = place - LOCAL_START
        else:
            name = space.partition("::")[0].upper()
            base, limit, offset = fixed(context, Context[name]), fixed(context, Context[f"{name}_SIZE"]), place
        return base + offset, _fits(offset, self.size, limit)

    def _in_windows(self, context: Value, top: Value, lane: Value, address: Value) -> list[tuple[Value, Value]]:
        """`in_fixed` for each space that a generic address may lie in."""
        spaces = ["shared::cluster", "local", *([] if self.writes else ["const", "param"])]
        starts = (generic_start(space.partition("::")[0], self.arch) for space in spaces)
        return [self._in_space(s, context, top, lane, address - start) for s, start in zip(spaces, starts, strict=True)]

    def _in_opened(self, opened: Value, address: Value) -> tuple[Value, Value]:
        offset = address - field(opened, Opened.START)
        size = field(opened, Opened.WRITE_SIZE if self.writes else Opened.READ_SIZE)
        return offset, (offset >= 0) & (offset <= size - self.size) & (address & self.size - 1 == 0)

    def _plainly(self, opened: Value, address: Value) -> tuple[Value, Value]:
        """The host's address for a read that need leave no trace, and whether this is one."""
        offset, size = address - field(opened, Opened.PLAIN_START), field(opened, Opened.PLAIN_SIZE)
        return address + field(opened, Opened.DISTANCE), _fits(offset, self.size, size)

    def _records(self, opened: Value) -> tuple[Value, Value]:
        names = (Opened.WRITE_FLAGS, Opened.WRITE_MARKS) if self.writes else (Opened.READ_FLAGS, Opened.READ_MARKS)
        return field(opened, names[0]), field(opened, names[1])

    def _touch(self, opened: Value, start: Value, size: int) -> None:
        opened.code.call("touch", _touch, opened, start, start + size, *self._records(opened))

    def _touch_one(self, opened: Value, offset: Value, wanted: Value, marks: Value, pages: Value) -> None:
        """Mostly the page is ready, and the marks lie in one word."""
        code, done = opened.code, opened.code.fresh("c")
        is_ready = wanted & ~code.load(pages + (offset >> _PAGE_BITS), np.uint8).astype(WORD) == 0
        with code.when(~is_ready | (offset & 63 > 64 - self.size), likely=False):
            self._touch(opened, offset, self.size)
            code.jump(done)
        with code.when(None if self.writes else marks != 0):
            word = marks + (offset >> 6 << 3)
            code.store(word, code.load(word) | (1 << self.size) - 1 << (offset & 63))
        code.label(done)

    # One lane

    def host_address(self, context: Value, site: Value, top: Value, lane: Value, address: Value) -> Value:
        """Of a global or generic address. If there is none, the block stops."""
        code = context.code
        if self.writes:
            found = self._call(Reach._find, context, site, top, lane, address)
            code.jump_if(found == 0, "stopped", likely=False)
            return found
        plain, is_plain = self._plainly(code.load(site), address)
        host = Variable(plain)
        with code.when(~is_plain, likely=False):
            host.set(self._call(Reach._find, context, site, top, lane, address))
            code.jump_if(host.get() == 0, "stopped")
        return host.get()

    def _find(self, code: Code, context: Value, site: Value, top: Value, lane: Value, address: Value) -> None:
        def use(opened: Value) -> None:
            offset, fits = self._in_opened(opened, address)
            with code.when(fits):
                code.store(site, opened)
                pages = field(opened, Opened.PAGES)
                with code.when(pages != 0):
                    self._touch_one(opened, offset, *self._records(opened), pages)
                code.leave(field(opened, Opened.DATA) + offset)

        for host, fits in self._in_windows(context, top, lane, address) if self.space == "generic" else ():
            with code.when(fits):
                code.leave(host)
        use(code.load(site))
        first, end = field(context, Context.ALLOCATIONS), field(context, Context.ALLOCATIONS_END)
        with code.counting(first, end, _OPENED_BYTES) as opened:
            use(opened)
        code.store(context + Context.STOPPED.offset, int(Reason.WRITE if self.writes else Reason.READ))
        code.store(context + Context.WANTED.offset, address)
        code.end(0)

    # A warp. The lanes' addresses are at ADDRESSES, and each function returns 0 if any is bad.

    def locate(self, context: Value, site: Value, top: Value, bits: Value) -> Value:
        """Leaves the host's addresses in their place."""
        return self._call(Reach._locate, context, site, top, bits)

    def load(self, context: Value, site: Value, top: Value, bits: Value) -> Value:
        """Returns where the lanes' bytes lie end to end."""
        return self._call(Reach._load, context, site, top, bits)

    def store(self, context: Value, site: Value, top: Value, bits: Value) -> Value:
        """From DATA."""
        return self._call(Reach._store, context, site, top, bits)

    def _hosts(self, code: Code, context: Value, site: Value, top: Value, bits: Value) -> tuple[Value, Value]:
        """The host's addresses, and whether they are consecutive. A lane that takes no part gets the first's."""
        first = intrinsic("cttz", bits, flag=True)
        lanes, mask = code.value(LANES), mask_of(bits)
        lanes, given = where(mask, lanes, first), code.load(context + ADDRESSES, WORD, WARP_SIZE)
        addresses = where(mask, given, code.load(context + ADDRESSES + WORD_BYTES * first))

        def is_run(places: Value) -> Value:
            return ~any_of(places != places.pick([0]) + code.value(LANES * self.size))

        if self.is_fixed:
            hosts, fits = self.in_fixed(context, top, lanes, addresses)
            with code.when(any_of(~fits), likely=False):
                code.leave(0)
            return hosts, is_run(hosts)

        found, done, opened = Variable(addresses), code.fresh("c"), code.load(site)
        hosts, fits = self._plainly(opened, addresses)
        found.set(hosts)
        if not self.writes:
            code.jump_if(~any_of(~fits), done, likely=True)
        offsets, fits = self._in_opened(opened, addresses)
        with code.when(~any_of(~fits), likely=True):
            records = *self._records(opened), field(opened, Opened.PAGES)
            code.jump_if(records[-1] == 0, done)
            with code.when(is_run(offsets)):
                self._touch(opened, offsets.pick([0]), WARP_SIZE * self.size)
                code.jump(done)
            code.store(context + ADDRESSES, offsets)
            with code.each_bit(bits) as lane:
                self._touch_one(opened, code.load(context + ADDRESSES + WORD_BYTES * lane), *records)
            code.jump(done)
        for hosts, fits in self._in_windows(context, top, lanes, addresses)[:2] if self.space == "generic" else ():
            found.set(hosts)
            code.jump_if(~any_of(~fits), done)
        with code.each_bit(bits) as lane:
            place = context + ADDRESSES + WORD_BYTES * lane
            host = self._call(Reach._find, context, site, top, lane, code.load(place))
            with code.when(host == 0):
                code.leave(0)
            code.store(place, host)
        hosts = code.load(context + ADDRESSES, WORD, WARP_SIZE)
        found.set(where(mask, hosts, code.load(context + ADDRESSES + WORD_BYTES * first)))
        code.label(done)
        return found.get(), is_run(found.get())

    def _locate(self, code: Code, context: Value, site: Value, top: Value, bits: Value) -> None:
        code.store(context + ADDRESSES, self._hosts(code, context, site, top, bits)[0])
        code.end(1)

    def _piece(self, place: Value, lanes: int = 1) -> Value:
        word = min(self.size, 8)
        return place.code.load(place, f"u{word}", lanes * self.size // word)

    def _load(self, code: Code, context: Value, site: Value, top: Value, bits: Value) -> None:
        hosts, is_run = self._hosts(code, context, site, top, bits)
        first = hosts.pick([0])
        with code.when(is_run):
            code.leave(first)
        with code.when(~any_of(hosts != first)):
            piece = self._piece(first)
            code.store(context + DATA, piece.spread(WARP_SIZE) if piece.width == 1 else piece.pick([0, 1] * WARP_SIZE))
            code.leave(context + DATA)
        code.store(context + ADDRESSES, hosts)
        with code.counting(0, WARP_SIZE, 8) as start:
            for lane in (start + i for i in range(8)):
                code.store(context + DATA + self.size * lane, self._piece(code.load(context + ADDRESSES + 8 * lane)))
        code.end(context + DATA)

    def _store(self, code: Code, context: Value, site: Value, top: Value, bits: Value) -> None:
        def put(place: Value, new: Value) -> Value:
            differs = (self._piece(place, new.width * new.itemsize // self.size) != new).astype(np.uint8)
            code.store(place, new)
            return any_of(differs != 0) if differs.width != 2 else differs.recast(np.uint16) != 0

        hosts, is_run = self._hosts(code, context, site, top, bits)
        changed = Variable(field(context, Context.CHANGED))
        with code.when(is_run & (bits == _EVERY_LANE)):
            code.store(
                context + Context.CHANGED.offset,
                changed.get() | put(hosts.pick([0]), self._piece(context + DATA, WARP_SIZE)),
            )
            code.leave(1)
        code.store(context + ADDRESSES, hosts)
        # As in `scatter`: the lowest lane of the last phase of 128 bytes writes last.
        flip = min(128 // self.size, WARP_SIZE) - 1
        with code.each_bit(bits_of(mask_of(bits).pick(LANES ^ flip))) as turn:
            lane = turn ^ flip
            place = code.load(context + ADDRESSES + WORD_BYTES * lane)
            changed.set(changed.get() | put(place, self._piece(context + DATA + self.size * lane)))
        code.store(context + Context.CHANGED.offset, changed.get())
        code.end(1)

    def only_global(self) -> Reach:
        return replace(self, space="global") if self.space == "generic" else self


def _touch(code: Code, opened: Value, start: Value, end: Value, flags: Value, marks: Value) -> None:
    source, pages = field(opened, Opened.SOURCE), field(opened, Opened.PAGES)
    wanted = flags.astype(np.uint8)
    with code.counting(start & -PAGE, end, PAGE) as first:
        page = pages + (first >> _PAGE_BITS)
        old = code.load(page, np.uint8)
        with code.when(wanted & ~old != 0, likely=False):
            with code.when(wanted & ~old & COPIED != 0):
                size = np.minimum(field(opened, Opened.SIZE) - first, PAGE)
                code.copy(field(opened, Opened.DATA) + first, source + first, size)
            code.store(page, old | wanted)
    with code.when(marks != 0), code.counting(start & -64, end, 64) as first:
        low, high = np.maximum(start - first, 0), np.minimum(end - first, 64)
        bits = ~np.uint64(0) >> (64 - high + low).view(np.uint64) << low.view(np.uint64)
        code.store(marks + (first >> 3), code.load(marks + (first >> 3), np.uint64) | bits)
    code.end()
