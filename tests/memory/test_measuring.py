import mmap
import threading
import time
from contextlib import nullcontext

import psutil
import pytest
import torch
from torch import nn

from truefit.core.torch_private import faked
from truefit.memory import gauge, heap, sampling
from truefit.memory.disk_copy import DiskCopy
from truefit.memory.ledger import Ledger, OverLimit
from truefit.memory.optimizer import optimizer_memory
from truefit.memory.trace import extend

CPU = torch.device("cpu")


def trace_of(rows):
    inputs = torch.ones(rows, 100)
    with Ledger() as ledger:
        doubled = inputs * 2
        pairs = doubled @ doubled.T
        del doubled, pairs
    return ledger.trace()


def test_a_trace_of_few_rows_extends_to_many_with_its_squares():
    trace = extend({rows: trace_of(rows) for rows in (2, 3, 4)}, 500)
    assert trace.peak() == pytest.approx(4 * (500 * 100 + 500 * 500))
    assert trace.flops.sum() == pytest.approx(2 * 500 * 500 * 100)


def test_an_operator_that_would_pass_the_limit_is_not_run():
    with pytest.raises(OverLimit), Ledger(limit=100_000_000):
        torch.ones(5_000_000)[:, None] * torch.ones(5_000_000)  # 100 TB


@pytest.mark.parametrize(
    "build", [torch.optim.SGD, lambda p: torch.optim.SGD(p, momentum=0.9), lambda p: torch.optim.AdamW(p, amsgrad=True)]
)
def test_optimizer_state_is_known_before_the_first_step(build):
    model = nn.Linear(50, 50)
    optimizer = build(model.parameters())
    predicted = optimizer_memory(optimizer).state
    assert not optimizer.state
    model(torch.ones(50)).sum().backward()
    optimizer.step()
    assert predicted == sum(t.nbytes for state in optimizer.state.values() for t in state.values() if t.ndim)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_containers_limit(line, folder, names, tmp_path):
    (group := tmp_path / folder).mkdir(parents=True)
    (tmp_path / "cgroup").write_text(line)
    for name, text in {names[0]: "1000", names[1]: "700", "memory.stat": f"{names[2]} 100"}.items():
        (group / name).write_text(text)
    assert gauge.container_room(tmp_path, tmp_path / "cgroup") == [400]


@pytest.mark.skipif(not heap.is_adjustable(CPU), reason="needs glibc")
@pytest.mark.parametrize(("kind", "kept"), [("lean", False), ("pooled", True)])
def test_a_heap_keeps_or_returns_freed_memory(kind, kept):
    heap.release(CPU, collect=True)
    with heap.set_to(CPU, kind):
        before = gauge.used(CPU)
        torch.ones(100_000_000, dtype=torch.uint8)
        assert (gauge.used(CPU) - before > 50e6) == kept


@pytest.mark.skipif(not heap.is_adjustable(CPU), reason="needs glibc")
def test_a_capped_heap_hands_back_what_is_free_and_leaves_no_thread_or_file():
    heap.release(CPU, collect=True)
    process = psutil.Process()
    before, threads, files = process.memory_info().rss, threading.active_count(), process.num_fds()
    with heap.set_to(CPU, "pooled"), heap.capped(CPU, before + 100_000_000), gauge.PeakMeter(CPU):
        bytearray(b"x") * 150_000_000
        for _ in range(1000):
            if process.memory_info().rss < before + 100_000_000:
                break
            time.sleep(0.01)
        assert process.memory_info().rss < before + 100_000_000
    assert threading.active_count() <= threads and process.num_fds() <= files


@pytest.mark.parametrize("status", [sampling._STATUS, "missing", __file__], ids=["linux", "none", "other"])
def test_resident_memory_is_read_anew_each_time(status, monkeypatch):
    monkeypatch.setattr(sampling, "_STATUS", status)
    with sampling.resident_memory() as read, mmap.mmap(-1, 50_000_000) as block:
        before = read()[0]
        block[:: mmap.PAGESIZE] = bytes(len(range(0, len(block), mmap.PAGESIZE)))
        assert read()[0] - before == pytest.approx(50e6, rel=0.1)


def test_a_disk_copy_gives_back_values_and_layout():
    tensors = {"large": torch.randn(30, 40, 30, 40).to(memory_format=torch.channels_last), "small": torch.arange(3)}
    torch.testing.assert_close(dict(DiskCopy(tensors)), tensors, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("shape", [(35, 32, 48, 48), (50, 32, 512, 64), (20, 64, 32, 300)])
def test_a_fake_lstm_takes_what_a_real_one_does(shape):
    steps, rows, inputs, width = shape
    lstm, peaks = nn.LSTM(inputs, width), []
    for mode in (nullcontext, faked):
        with mode(), Ledger() as ledger:
            lstm(torch.zeros(steps, rows, inputs))
        peaks.append(ledger.trace().peak())
    assert peaks[0] <= peaks[1] <= 1.25 * peaks[0]


def test_a_fake_pass_does_not_count_the_weights():
    layer = nn.Linear(256, 256, bias=False).requires_grad_(False)
    with faked(), Ledger() as ledger:
        layer(torch.ones(4, 256))
    assert ledger.trace().peak() == 2 * 4 * 256 * 4  # the input and the output
