"""Turns the replies to probes into figures."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mqrig.measure.result import Probe, Result
from mqrig.mqtt.prober import Trip, round_trips
from mqrig.util.stats import Summary

_ECHO_HEADER = re.compile(rb"(\d{1,18}) (\d{1,18}) (\d{1,18}|-) (.*)\n", re.DOTALL)
_PUBACK_HEADER = re.compile(rb"(\d{1,18})\n")
_TIMESTAMP_STEP_MS = 1
_CRYSTAL_DRIFT = 50e-6


class EchoHeader(NamedTuple):
    gap_ms: float
    handler_ms: float
    board_clock_ms: int | None
    task: str


class OneWay(NamedTuple):
    downlink: Summary
    uplink: Summary
    error_ms: float


def read_echo(trip: Trip) -> EchoHeader | None:
    """None if it was lost, or answered by firmware other than mqnode."""
    header = _ECHO_HEADER.fullmatch(trip.header)
    if not header:
        return None
    clock_ms = None if header[3] == b"-" else int(header[3])
    task = header[4].decode(errors="replace")
    return EchoHeader(int(header[1]) / 1000, int(header[2]) / 1000, clock_ms, task)


def gap_ms(trip: Trip) -> float:
    """Of the gap in which it arrived."""
    echo = read_echo(trip)
    return echo.gap_ms if echo else 0


def add_trips(result: Result, trips: Sequence[Trip], splits: bool) -> None:
    """Where the radio dozes, no probe `splits` into its wait for that and its wait for the loop."""
    echoes, metrics = [each for each in trips if each.kind == "echo"], result.metrics
    metrics["rtt_ms"], result.probes = round_trips(echoes), split(echoes)
    for probe in () if splits else result.probes:
        probe.network_ms = probe.loop_ms = None
    if others := [each for each in trips if each.kind == "puback"]:
        metrics["puback_ms"] = pubacks(others)
    metrics["host_delay_ms"] = Summary.of([each.host_delay_ms for each in trips])
    if legs := one_way(echoes):
        metrics["downlink_ms"], metrics["uplink_ms"], result.one_way_error_ms = legs


def pubacks(trips: Sequence[Trip]) -> Summary:
    """As the board timed them."""
    headers = [_PUBACK_HEADER.fullmatch(each.header) for each in trips]
    return Summary.of([int(header[1]) / 1000 if header else None for header in headers])


def split(echoes: Sequence[Trip]) -> list[Probe]:
    """A probe's wait for the loop is its time above the path's floor, capped by its gap."""
    replies = [(each, read_echo(each)) for each in echoes]
    floor_ms = min(
        (each.rtt_ms - echo.handler_ms for each, echo in replies if echo and each.rtt_ms), default=0
    )
    return [_split_one(each, echo, floor_ms, echoes[0].sent_s) for each, echo in replies]


def _split_one(trip: Trip, echo: EchoHeader | None, floor_ms: float, start_s: float) -> Probe:
    sent_s, rtt_ms = round(trip.sent_s - start_s, 6), trip.rtt_ms
    if echo is None or rtt_ms is None:
        return Probe(sent_s=sent_s, rtt_ms=rtt_ms and round(rtt_ms, 3))
    loop_ms = min(rtt_ms - echo.handler_ms - floor_ms, echo.gap_ms)
    return Probe(
        sent_s=sent_s,
        rtt_ms=round(rtt_ms, 3),
        network_ms=round(rtt_ms - echo.handler_ms - loop_ms, 3),
        loop_ms=round(loop_ms, 3),
        handler_ms=echo.handler_ms,
        gap_ms=echo.gap_ms,
        task=echo.task,
    )


def one_way(echoes: Sequence[Trip]) -> OneWay | None:
    """Needs no agreement between the clocks. None if the board's is not set, or was stepped.

    The board stamped each probe after it was sent and before its reply came, which fences in the
    offset between the clocks. The middle is taken, and half the width is the most it can be off.
    """
    legs = [
        (echo.board_clock_ms - each.sent_s * 1000, each.received_s * 1000 - echo.board_clock_ms)
        for each in echoes
        if (echo := read_echo(each)) and echo.board_clock_ms and each.received_s
    ]
    if not legs:
        return None
    least_down, least_up = (min(leg) for leg in zip(*legs, strict=True))
    drift_ms = (echoes[-1].sent_s - echoes[0].sent_s) * 1000 * _CRYSTAL_DRIFT
    slack_ms = _TIMESTAMP_STEP_MS + drift_ms
    if least_down + least_up < -slack_ms:
        return None
    offset_ms = (least_down - least_up) / 2
    lost = sum(each.received_s is None for each in echoes)
    return OneWay(
        Summary.of([max(down - offset_ms, 0) for down, _ in legs], lost),
        Summary.of([max(up + offset_ms, 0) for _, up in legs], lost),
        round((least_down + least_up) / 2 + slack_ms, 3),
    )
