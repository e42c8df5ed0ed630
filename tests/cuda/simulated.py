"""An accelerator named "sim", for machines that have none: `pytest -p tests.cuda.simulated tests/cuda`.

As on a GPU, `device="auto"` takes it, mixing it with the CPU raises, the backward pass has a thread of its own, and it
has its own generator, autocast and memory. It has no cache of blocks, streams, TF32, cuDNN or fused attention.
The first import compiles it, which needs a C++ compiler. It cannot be unloaded, so it needs a process of its own.
"""

import ctypes
import os
import sys
import types
from pathlib import Path

import torch
from torch.utils import cpp_extension

os.environ["USE_HUB_KERNELS"] = "0"  # transformers would look for kernels for this device
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # ninja is there

_source = str(Path(__file__).with_suffix(".cpp"))
_name = f"sim_{torch.__version__.partition('+')[0].replace('.', '_')}"
_library = ctypes.PyDLL(cpp_extension.load(_name, [_source], extra_cflags=["-O0"], is_python_module=False))

# Each has a `.value`. `syncs` counts what would make the host wait for a GPU, and `failures` its device-side asserts.
limit, syncs, failures, no_float64 = (
    ctypes.c_int64.in_dll(_library, f"sim_{name}") for name in ("limit", "syncs", "failures", "no_float64")
)


def _draws(state, *, write):
    with torch.utils._python_dispatch._disable_current_modes():
        _library.sim_draws(ctypes.c_void_p(state.data_ptr()), write)
    return state


_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    get_rng_state=lambda device=None: _draws(torch.default_generator.get_state(), write=False),
    set_rng_state=lambda state, device=None: _draws(state, write=True),
    manual_seed_all=lambda seed: _draws(torch.Generator().manual_seed(seed).get_state(), write=True),
)
torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _module)
