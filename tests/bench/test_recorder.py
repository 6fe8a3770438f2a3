import random
import statistics

import pytest

from pbftnet_bench.harness.load.recorder import Recorder


def record(recorder, *replies):
    for at, latency in replies:
        recorder.times.append(recorder.started + at)
        recorder.latencies.append(latency)
    recorder.fold()


def test_percentiles_are_within_a_percent_of_the_exact_ones_and_nothing_is_kept():
    recorder, draw = Recorder(), random.Random(1)
    latencies = [draw.lognormvariate(-4, 1) for _ in range(20_000)]
    for start in range(0, len(latencies), 1000):
        record(recorder, *((0, each) for each in latencies[start : start + 1000]))
    exact = statistics.quantiles(latencies, n=100)
    assert recorder.percentile_ms(50) == pytest.approx(1000 * exact[49], rel=0.01)
    assert recorder.percentile_ms(99) == pytest.approx(1000 * exact[98], rel=0.01)
    assert recorder.latencies == recorder.times == []


def test_silence_is_a_stall_only_while_a_call_waits():
    recorder = Recorder()
    record(recorder, (1, 0.01), (6, 0.02))
    assert recorder.longest_stall_s == pytest.approx(0.02)
    record(recorder, (8, 2.5), (8.1, 2.6))
    assert recorder.longest_stall_s == pytest.approx(2)


def test_replies_after_the_end_count_for_latency_but_not_for_throughput():
    recorder = Recorder()
    recorder.started -= 1000.05
    recorder.end()
    record(recorder, (0.01, 0.001), (0.02, 0.001), (0.25, 0.001), (5000, 9))
    assert recorder.timeline()[:4] == [20, 0, 10, 0]
    assert recorder.ops_per_second() * recorder.elapsed_s == pytest.approx(3)
    assert recorder.ops_between(0.05, 0.35) == 5
    assert recorder.percentile_ms(99) == pytest.approx(9000, rel=0.01)


def test_the_warm_up_is_forgotten_but_still_counted_as_sent():
    recorder = Recorder()
    record(recorder, (0, 5))
    recorder.begin()
    assert (recorder.percentile_ms(50), recorder.replies) == (None, 1)
