"""Shares an ESP32's RAM between MicroPython and the system, where TLS and the network live.

When its heap is full, MicroPython doubles it. On an ESP32-C3 that leaves the system too little
for TLS and a few packets at once. So where RAM is that short, grow the heap first, by less.
"""

import gc

import esp32
from micropython import const

from mqnode.settings import load

_WIFI_BYTES = const(46_000)
_TLS_BYTES = const(64_000)  # Buffers, roots and a handshake, and lwIP's segments.
_COLLECT_BYTES = const(12_000)
_MIN_GROWTH_BYTES = const(16_000)


def leave_room_for_tls() -> "list[None] | None":
    """Call while the heap is nearly empty, and keep the result: an empty area is given back."""
    try:
        if not load(None)["broker"]["tls"]:
            return None
    except ValueError:  # `Node` will say what is wrong, or be given settings of its own.
        return None
    gc.collect()
    system_bytes = sum(region[1] for region in esp32.idf_heap_info(esp32.HEAP_DATA))
    growth_bytes = system_bytes - _WIFI_BYTES - _TLS_BYTES
    block_bytes = _largest_block()
    heap_bytes = gc.mem_alloc() + gc.mem_free() - block_bytes
    if not _MIN_GROWTH_BYTES <= growth_bytes < min(heap_bytes, block_bytes - heap_bytes):
        return None
    try:
        anchor = _grow(growth_bytes, block_bytes)
    except MemoryError:
        anchor = None
    gc.collect()
    # Garbage between lasting objects leaves holes too small to use, and the heap would grow again.
    gc.threshold(_COLLECT_BYTES)
    return anchor


def _grow(growth_bytes: int, block_bytes: int) -> "list[None]":
    # The heap grows by at most the largest free block, so hold all of that but the wanted part.
    held: list[object] = [bytearray((block_bytes - growth_bytes) * 512 // 525)]
    left_bytes = _largest_block()
    while True:
        anchor = [None] * (left_bytes * 7 // 8 // 4)
        if _largest_block() < left_bytes:
            break
        held.append(anchor)  # It fitted into the old heap.
    held.clear()
    del anchor[40:]
    for _ in range(10):  # Each pop halves a list's spare room, in place.
        anchor.pop()
    return anchor


def _largest_block() -> int:
    return int(max(region[2] for region in esp32.idf_heap_info(esp32.HEAP_DATA)))
