"""Importing this gives the process a simulated GPU: the CPU's numbers under CUDA's placement rules.

It notes mixed devices, `.numpy()`, CPU generators, integer products, pickled tensors and fused
optimisers on unlike layouts in `FAULTS`. It has no cuDNN, Triton, NCCL, streams or fused recurrent
cells. It needs torch's CUDA build, with no_streams.c preloaded.
"""

import contextlib
import traceback
import warnings
from functools import partial

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

FAULTS = {}
"""The calls that led to each fault, by its message and line."""
operations = 0

INDEXING = {
    *(aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_),
    *(aten._unsafe_index, aten._unsafe_index_put),
}
ANY_DEVICES = {
    *(aten.copy_, aten._to_copy, aten._pack_padded_sequence, aten.is_same_size),
    *(aten._has_compatible_shallow_copy_type, aten._has_same_storage_numel),
}
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.addmv, aten.baddbmm}
FACTORIES = (
    *("_efficientzerotensor", "empty", "empty_strided", "empty_permuted", "zeros", "ones", "full"),
    *("arange", "eye", "linspace", "logspace", "rand", "randn", "randint", "randperm"),
    *("scalar_tensor", "tril_indices", "triu_indices"),
)


def fault(message):
    frames = reversed(traceback.extract_stack())
    ours = [f for f in frames if "site-packages" not in f.filename and f.filename != __file__]
    lines = [f"{frame.filename}:{frame.lineno}" for frame in ours[:5]]
    FAULTS.setdefault(f"{message} at {lines[0]}", lines[1:])


class OnGPU(Tensor):
    """It reports cuda:0, and keeps its numbers in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {}
        if host.layout == torch.strided:
            layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(
            cls, host.shape, **layout, dtype=host.dtype, device=GPU, storage_size=2**40
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, tensor):
        Tensor.data.__set__(self, tensor)
        self.host = on_host(tensor)

    def __repr__(self):
        return f"OnGPU({self.host!r})"

    def __format__(self, spec):
        return format(self.host, spec)

    def tolist(self):
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            fault("a GPU's tensor is converted to NumPy")
        return self.host.numpy()

    def __reduce_ex__(self, protocol):
        if not any(frame.name in ("_save", "_legacy_save") for frame in traceback.extract_stack()):
            fault("a GPU's tensor is pickled")
        return self.host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        memo[id(self)] = copy = OnGPU(self.host.clone()).requires_grad_(self.requires_grad)
        if getattr(self, "_is_param", False):
            copy._is_param = True
        return copy


def on_host(value):
    return value.host if isinstance(value, OnGPU) else value


def is_on_cpu(value):
    return isinstance(value, Tensor) and not isinstance(value, OnGPU) and not value._is_zerotensor()


def check(func, args, leaves):
    """Note what CUDA would refuse. A CPU's scalar may be read, and its indices too."""
    name = func.overloadpacket
    if name in INDEXING:
        if is_on_cpu(args[0]) or (len(args) > 2 and is_on_cpu(args[2]) and args[2].ndim):
            fault(f"{func} mixes devices")
    elif name not in ANY_DEVICES:
        is_written = func._schema.is_mutable and args and is_on_cpu(args[0])
        if is_written or any(is_on_cpu(leaf) and leaf.ndim for leaf in leaves):
            fault(f"{func} mixes devices")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        fault(f"{func} takes a CPU's generator")
    if name in PRODUCTS and not (args[1].is_floating_point() or args[1].is_complex()):
        fault(f"{func} multiplies integers")
    if func.name().startswith(("aten::_fused_adam", "aten::_fused_sgd")):
        for group in zip(*filter(None, args[:3]), strict=True):
            if len({(t.dtype, t.squeeze().stride()) for t in map(on_host, group)}) > 1:
                fault(f"{func} takes unlike layouts")


def run(func, args, kwargs):
    global operations
    operations += 1
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(
        func.name(), "CompositeImplicitAutograd"
    )
    if is_composite and func.overloadpacket not in ANY_DEVICES:
        with contextlib.suppress(NotImplementedError):
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
    check(func, args, leaves := tree_leaves((args, kwargs)))
    stays = (kwargs.get("device") or GPU).type == "cuda"
    if kwargs.get("device") is not None and stays:
        kwargs = kwargs | {"device": CPU}
    if kwargs.get("non_blocking"):
        kwargs = kwargs | {"non_blocking": False, "pin_memory": False}
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    with torch._C._DisableAutocast():
        result = func(*host_args, **host_kwargs)
    if func._schema.is_mutable:
        given = {id(on_host(leaf)): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        return tree_map(partial(written, given), result)
    is_view = func.is_view and isinstance(args[0], OnGPU)
    with torch.inference_mode(args[0].is_inference()) if is_view else contextlib.nullcontext():
        return tree_map(lambda t: OnGPU(t) if isinstance(t, Tensor) and stays else t, result)


def written(given, host):
    """Return the argument that an operation wrote to, in the shape that it has now."""
    if not isinstance(host, Tensor):
        return host
    if (tensor := given.get(id(host))) is None:
        return OnGPU(host)
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            layout = host.shape, host.stride(), host.storage_offset()
            aten.as_strided_.default.redispatch(keys, tensor, *layout)
    return tensor


def made(func, *args, **kwargs):
    return run(func, args, kwargs | {"device": GPU, "pin_memory": None})


def copied(tensor, source, non_blocking=False):
    on_host(tensor).copy_(on_host(source))
    return tensor


def replace_kernels():
    """Those that no tensor of ours takes part in, and so would reach the driver."""
    library = torch.library.Library("aten", "IMPL")
    for name in FACTORIES:
        for overload in getattr(aten, name).overloads():
            func = getattr(getattr(aten, name), overload)
            if any(a.name == "device" for a in func._schema.arguments) and "names" not in overload:
                stand_in = aten.zeros.default if name == "_efficientzerotensor" else func
                with contextlib.suppress(RuntimeError):
                    library.impl(func, partial(made, stand_in), "CUDA", allow_override=True)
    library.impl(aten.copy_.default, copied, "CUDA", allow_override=True)
    return library


class Absent(backend_registration._DummyBackendModule):
    """It takes the accelerator's role from CUDA, so that nothing asks CUDA's driver."""

    def is_available(self):
        return False

    def device_count(self):
        return 0

    def get_rng_state(self, *_):
        return None

    def set_rng_state(self, *_):
        pass


def replace_driver():
    backend_registration._setup_privateuseone_for_python_backend("absent", backend_module=Absent())
    nothing = (
        *("_lazy_init", "init", "set_device", "empty_cache", "synchronize", "manual_seed"),
        *("manual_seed_all", "set_rng_state", "set_rng_state_all"),
    )
    answers = dict.fromkeys(nothing) | {
        **{"is_available": True, "device_count": 1, "current_device": 0},
        **{"memory_reserved": 0, "memory_allocated": 0, "max_memory_reserved": 0},
        **{"mem_get_info": (3 * 10**9, 3 * 10**9), "get_device_capability": (9, 0)},
        **{"get_device_name": "Simulated", "is_bf16_supported": True},
        **{"is_current_stream_capturing": False, "device_of": contextlib.nullcontext()},
        **{"get_rng_state": torch.zeros(1), "get_rng_state_all": []},
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = lambda *_: None
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    for name in "flash", "mem_efficient", "cudnn":
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)


with warnings.catch_warnings(action="ignore"):
    LIBRARY = replace_kernels()  # its kernels last as long as it does
replace_driver()
