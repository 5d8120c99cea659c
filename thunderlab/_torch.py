"""The private names of torch that thunderlab uses. A new torch is checked against this file.

Each is an attribute here, without its underscore: `_torch.set_grad_enabled`. The tables map the
module or class that holds some to their names. `tests/test_private_torch.py` resolves them all.
"""

from __future__ import annotations

import pkgutil
from typing import Any

# Every build has these, so they are bound on import.
ALWAYS = {
    "torch": """
        _C _debug_has_internal_overlap _foreach_copy_ _foreach_norm _fused_adam_ _fused_adamw_
        _log_softmax_backward_data _scaled_dot_product_flash_attention_for_cpu _scaled_mm
        _pad_packed_sequence _softmax_backward_data _tensor_classes
    """,
    "torch.Tensor": "_make_subclass _make_wrapper_subclass",
    "torch._C": """
        DispatchKey DispatchKeySet StorageBase TensorBase _DisableAutocast _ForceDispatchKeyGuard
        _InferenceMode _SDPBackend _are_functorch_transforms_active _autograd _current_autograd_node
        _current_graph_task_id _disabled_torch_function_impl _dispatch_has_kernel_for_dispatch_key
        _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set
        _get_deterministic_algorithms _get_deterministic_algorithms_warn_only
        _get_deterministic_fill_uninitialized_memory _get_fp32_precision_getter
        _get_function_stack_at _get_sdp_priority_order _has_storage _increment_version
        _is_any_autocast_enabled _is_tracing _len_torch_dispatch_stack _len_torch_function_stack
        _pop_torch_dispatch_stack _push_on_torch_dispatch_stack
        _dispatch_tls_set_dispatch_key_excluded
        _pop_torch_function_stack _push_on_torch_function_stack _set_fp32_precision_setter
        _set_grad_enabled _set_sdp_priority_order _should_allow_numbers_as_tensors
        _storage_Use_Count _RestorePythonTLSSnapshot _ExcludeDispatchKeyGuard _parse_dispatch_key
    """,
    "torch._C._autograd": """
        _get_current_graph_task_keep_graph _top_saved_tensors_default_hooks
        _pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks
        _unsafe_set_version_counter
    """,
    "torch._C._dynamo": "eval_frame",
    "torch._C._dynamo.guards": "TensorGuards _empty_strided_cpu _empty_strided_cuda dict_version",
    "torch._guards": "TracingContext",
    "torch._library.custom_ops": "OPDEFS",
    "torch._ops": "OpOverload OpOverloadPacket _OpNamespace",
    "torch._utils": "_flatten_dense_tensors",
    "torch.autograd": "_enable_record_function _get_sequence_nr _profiler_enabled",
    "torch.autograd.Variable": "_execution_engine",
    "torch.cuda": "_CudaDeviceProperties _sleep",
    "torch.library": "_scoped_library",
    "torch.mps": "_get_default_mps_generator",
    "torch.nn.Module": "_call_impl",
    "torch.utils": "_device _pytree",
    "torch.utils._device": "DeviceContext",
    "torch.utils._python_dispatch": "TorchDispatchMode",
    "torch.utils._pytree": "SUPPORTED_NODES _get_node_type tree_flatten tree_unflatten",
    "torch.utils.checkpoint": "_StopRecomputationError _checkpoint_without_reentrant_generator",
}
# Bound on first use: they are slow to import, or need a build with `torch.distributed`.
ON_DEMAND = {
    "torch._C": "_distributed_c10d",
    "torch._C._distributed_c10d": "_resolve_process_group",
    "torch._inductor.graph": "GraphLowering",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
    "torch.distributed.distributed_c10d": "_world",
    "torch.distributed.tensor._api": "_ToTorchTensor",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta",
    "torch.distributed.tensor._random": "is_rng_supported_mesh",
    "torch.distributed.tensor._redistribute": "_gen_transform_infos",
}
CUDA_ONLY = {
    "torch._C": """
        _cuda_getCurrentRawStream _cuda_getDevice _cuda_get_cudnn_benchmark_limit
        _cuda_set_cudnn_benchmark_limit
    """,
}
# Not bound here: code reads these from its own objects, patches them, or matches them as strings.
MEMBERS = {
    "torch.Generator": "_cdata",
    "torch.Tensor": "_backward_hooks _base _is_view _is_zerotensor _use_count _version",
    "torch.UntypedStorage": "_cdata",
    "torch._C": """
        _VariableFunctions _fft _group_tensors_by_device_and_dtype _has_torch_function _infer_size
        _get_tracing_state _linalg _log_api_usage_once _nn _special
    """,
    "torch._C._functions": "AccumulateGrad",
    "torch._C._functions.AccumulateGrad": "_sequence_nr",
    "torch._C._functions.EmbeddingBackward0": "_saved_sparse",
    "torch._C._functions.GatherBackward0": "_saved_sparse_grad",
    "torch._C._functions.PowBackward0": "_raw_saved_self _saved_exponent",
    "torch.autograd": "_engine_run_backward _make_grads",
    "torch.autograd.Function": "_backward_cls",
    "torch.autograd.forward_ad": "_current_level",
    "torch.distributed._composable_state": "_module_state_mapping",
    "torch.distributed.fsdp": "_fully_shard",
    "torch.distributed.tensor.DTensor": "_local_tensor _op_dispatcher _spec",
    "torch.nn.Module": "_compiled_call_impl _slow_forward _wrapped_call_impl",
    "torch.nn.parallel.DistributedDataParallel": """
        _active_ddp_module _distributed_broadcast_coalesced
    """,
    "torch.ops.mkldnn": "_linear_pointwise",
    "torch.utils.checkpoint": """
        _CheckpointFrame _allowed_determinism_checks_to_fns _enable_checkpoint_early_stop
    """,
    "torch.utils.data.dataloader": "_BaseDataLoaderIter",
}
# Only instances have these, so the test looks for where the module assigns them.
INSTANCE_ATTRIBUTES = {
    "torch._dynamo.eval_frame": "_orig_mod _torchdynamo_orig_callable",
    "torch._library.custom_ops": "_init_fn",
    "torch.nn.modules.module": """
        _backward_hooks _backward_pre_hooks _buffers _forward_hooks _forward_pre_hooks _modules
        _parameters
    """,
    "torch.utils.checkpoint": "early_stop recomp_counter weak_holders",
}


def paths(table: dict[str, str]) -> list[str]:
    return [f"{owner}.{name}" for owner, names in table.items() for name in names.split()]


def _bound_name(path: str) -> str:
    return path.rpartition(".")[2].lstrip("_")


PATHS = {_bound_name(p): p for table in (ALWAYS, ON_DEMAND, CUDA_ONLY) for p in paths(table)}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"`{name}` is not listed in {__name__}")
    found = globals()[name] = pkgutil.resolve_name(PATHS[name])
    return found


for _path in paths(ALWAYS):
    __getattr__(_bound_name(_path))
