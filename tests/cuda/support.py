"""The plain loop on an accelerator, and ways to see what happens there."""

import copy
import gc
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from tests.support import loss_of


def plain_updates(task, device, *, epochs=1, autocast=None):
    """Trains a copy of the model on the device, on the data in order. Returns it on the host, and the losses."""
    model, losses = copy.deepcopy(task.model).to(device).train(), []
    optimizer = task.optimizer([p for p in model.parameters() if p.requires_grad])
    torch.manual_seed(task.seed)
    for start in [*range(0, len(task.train_data), task.batch_size)] * epochs:
        batch = (task.collate or default_collate)(task.train_data[start : start + task.batch_size])
        batch = batch.to(device) if hasattr(batch, "to") else tree_map_only(torch.Tensor, lambda t: t.to(device), batch)
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            loss = loss_of(task, model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.cpu(), losses


def error_of_the_update(found, expected, start):
    """Relative to how far the weights have moved."""
    found, expected, start = (torch.cat([p.flatten() for p in m.parameters()]) for m in (found, expected, start))
    return ((found - expected).norm() / (expected - start).norm()).item()


@contextmanager
def counting_waits(device):
    """Afterwards the list holds how often the host waited for the device."""
    counted = []
    if device.type == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            yield counted
        counted.append(sum(event.name == "cudaStreamSynchronize" for event in profile.events()))
    else:
        from tests.cuda.simulated import syncs

        before = syncs.value
        yield counted
        counted.append(syncs.value - before)


@contextmanager
def no_failed_kernel(device):
    if device.type == "cuda":
        yield
        torch.cuda.synchronize()  # raises after a device-side assert
    else:
        from tests.cuda.simulated import failures

        before = failures.value
        yield
        assert failures.value == before


@contextmanager
def only_free(device, size):
    """As on a card that has so many bytes left. Yields what is reserved already."""
    gc.collect()
    torch.accelerator.empty_cache()
    held = torch.accelerator.memory_reserved()
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction((held + size) / torch.cuda.mem_get_info()[1])
        try:
            yield held
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        from tests.cuda.simulated import limit

        before, limit.value = limit.value, held + size
        try:
            yield held
        finally:
            limit.value = before
