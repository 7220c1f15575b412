"""All of torch that reaches a GPU without going through its dispatcher, answered for the simulated one."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.support.simulated_cuda.operations import DEVICE, Operations, numbers_of

_MEMORY = 80 * 2**30
_AN_H100 = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "get_device_name": "simulated",
    "get_device_capability": (9, 0),
    "get_device_properties": SimpleNamespace(
        name="simulated",
        total_memory=_MEMORY,
        major=9,
        minor=0,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    ),
    "get_per_process_memory_fraction": 1.0,
    "mem_get_info": (_MEMORY, _MEMORY),
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
    **dict.fromkeys(
        ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], 0
    ),
    **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
    **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state"]),
}


def install():
    """For the rest of the process."""
    for name, answer in _AN_H100.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    operations = Operations.current = Operations()
    torch.cuda.set_sync_debug_mode = partial(setattr, operations, "sync_debug_mode")
    address = torch.UntypedStorage.data_ptr
    torch.UntypedStorage.data_ptr = lambda storage: address(getattr(storage, "on_the_host", storage))
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda _: None
    torch.autograd.set_multithreading_enabled(False)
    nn.Module._apply = _converted
    operations.__enter__()
    _PythonValues().__enter__()


def _converted(module, convert, recurse=True):
    """`Module.to` keeps each parameter's identity between real devices, and so keeps weights tied."""
    for parameter in module.parameters(recurse):
        with torch.no_grad():
            new = convert(parameter)
        if new.device == parameter.device:
            parameter.data = new
        else:
            attributes = vars(parameter).copy()
            torch.utils.swap_tensors(parameter, nn.Parameter(new.detach(), parameter.requires_grad))
            vars(parameter).update(attributes)
    for owner in module.modules() if recurse else [module]:
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            owner._buffers[name] = convert(buffer)
    return module


class _PythonValues(TorchFunctionMode):
    """Torch writes Python's numbers and lists straight into a tensor's memory, and reads them from there."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = args[0] if args else None
        if not isinstance(first, torch.Tensor):
            if name in ("tensor", "as_tensor") and torch.device(kwargs.get("device") or "cpu").type == "cuda":
                return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        elif first.is_cuda:
            return _of_a_device_tensor(function, name, *args, **kwargs)
        elif name == "pin_memory":
            return first
        return function(*args, **kwargs)


def _of_a_device_tensor(function, name, tensor, /, *args, **kwargs):
    match name:
        case "numpy" | "__array__" | "pin_memory":
            raise TypeError(f"{name} needs a tensor on the CPU")
        case "tolist" | "__repr__" | "__format__":
            return function(tensor.detach().cpu(), *args, **kwargs)
        case "data_ptr":
            return numbers_of(tensor).data_ptr()
        case "new_tensor":
            return torch.tensor(args[0], dtype=kwargs.get("dtype", tensor.dtype)).to(DEVICE)
        case "__deepcopy__":
            copy = tensor.detach().clone()
            return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
        case "__getitem__" | "__setitem__":
            index, *values = args
            parts = index if isinstance(index, tuple) else (index,)
            parts = [torch.tensor(part).long() if isinstance(part, list | range) else part for part in parts]
            values = [tensor.new_full((), one) if isinstance(one, int | float) else one for one in values]
            return function(tensor, tuple(parts), *values)
    return function(tensor, *args, **kwargs)
