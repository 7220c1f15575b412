"""Tensors that say they are on cuda:0, and keep their numbers on the CPU."""

import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import kernels

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)

_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WITH_AUTOGRAD = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


class OnTheDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        storage, place = (
            numbers.untyped_storage(),
            (numbers.shape, numbers.stride(), numbers.storage_offset()),
        )
        tensor = cls._make_wrapper_subclass(
            cls, *place, dtype=numbers.dtype, device=DEVICE, storage_size=storage.nbytes()
        )
        tensor.untyped_storage().on_the_host = storage  # so views and `.data = …` need no care
        return tensor

    def __init__(self, numbers):
        pass

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return Operations.current.__torch_dispatch__(operation, types, args, kwargs)


def numbers_of(tensor):
    """A CPU tensor on the same memory."""
    if not tensor.is_cuda:
        return tensor
    with torch._C._DisableTorchDispatch():
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().on_the_host, *place)


class Operations(TorchDispatchMode):
    """Checks each operation as CUDA would, and does it on the CPU."""

    current = None
    sync_debug_mode = "default"

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        has_inputs_there, target = any(tensor.is_cuda for tensor in tensors), kwargs.get("device")
        ends_there = target.type == "cuda" if target else has_inputs_there
        if not (has_inputs_there or ends_there):
            return operation(*args, **kwargs)
        if operation is aten._has_compatible_shallow_copy_type.default:
            return True
        if has_inputs_there:
            _require_one_device(operation, args, tensors)
        if self.sync_debug_mode != "default" and _waits(operation, args, kwargs, ends_there):
            self._report(f"called a synchronizing CUDA operation: {operation}")

        own_args, own_kwargs = tree_map_only(torch.Tensor, numbers_of, (args, kwargs))
        kernel = _CUDA_ONLY.get(operation.overloadpacket.__name__, operation)
        with torch.autocast("cpu", enabled=False):
            result = kernel(*own_args, **own_kwargs | ({"device": "cpu"} if target else {}))
        if not ends_there or result is None:
            return result
        if own_args and result is own_args[0] and torch.Tag.inplace_view not in operation.tags:
            return args[0]
        result = tree_map_only(torch.Tensor, OnTheDevice, result)
        aliases = has_inputs_there and any(returned.alias_info for returned in operation._schema.returns)
        return return_and_correct_aliasing(operation, args, kwargs, result) if aliases else result

    def _report(self, message):
        if self.sync_debug_mode == "error":
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)


def _indices(operation, args):
    return [index for index in args[1] if index is not None] if operation.overloadpacket in _INDEXING else []


def _require_one_device(operation, args, tensors):
    """Copies, single numbers and the indices of a tensor that is on the device may be on the CPU."""
    if operation.overloadpacket in (aten.copy_, aten._foreach_copy_):
        return
    excused = {id(index) for index in _indices(operation, args)}
    if any(tensor.is_cpu and tensor.ndim and id(tensor) not in excused for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got cuda and cpu")


def _waits(operation, args, kwargs, ends_there):
    match operation.overloadpacket:
        case aten._to_copy:
            return args[0].is_cuda != ends_there and not kwargs.get("non_blocking")
        case aten.copy_:
            return args[0].is_cuda != args[1].is_cuda and not any(args[2:])
        case kind if kind in _INDEXING:
            return any(index.is_cpu or index.dtype == torch.bool for index in _indices(operation, args))
    return bool(_READS_VALUES.intersection(operation.tags))


def _attended(query, key, value, edges, is_causal, scale, window):
    assert query.dtype in (torch.bfloat16, torch.float16)
    window = window or (-1, 0 if is_causal else -1)
    return kernels.varlen_attn(query, key, value, *edges, scale=scale, window_size=window, enable_gqa=True)


def _varlen(query, key, value, *rest):
    edges, (is_causal, scale, window, *_) = rest[:4], (*rest[4:], None, None, None)
    output = _attended(query, key, value, edges, is_causal, scale, window)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(upstream, query, key, value, output, log_sum, *rest):
    edges, (is_causal, _, scale, window, *_) = rest[:4], (*rest[4:], None, None)
    with torch._C._ForceDispatchKeyGuard(*_WITH_AUTOGRAD), torch.enable_grad():
        leaves = [states.detach().requires_grad_() for states in (query, key, value)]
        return torch.autograd.grad(_attended(*leaves, edges, is_causal, scale, window), leaves, upstream)


def _histc(values, *args, **kwargs):
    return torch.histc(values.float(), *args, **kwargs).to(values.dtype)


_CUDA_ONLY = {"_varlen_attn": _varlen, "_varlen_attn_backward": _varlen_backward, "histc": _histc}
