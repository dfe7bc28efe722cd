"""Read the `DeepSpeed` strategy's `config`, check its keys and rename deprecated ones."""

import copy
import re
from typing import Any

from launcher.base.errors import Refusal, nearest, suggest
from launcher.base.libraries import require
from launcher.base.limits import check_size, too_deep
from launcher.base.notices import notice
from launcher.text import existing_file, read_config

_TOP_LEVEL_KEYS = """
    activation_checkpointing aio amp autotuning bf16 checkpoint comet comms_config comms_logger
    communication_data_type compile csv_monitor data_efficiency data_types dataloader_drop_last
    datastates disable_allgather disable_python_gc dump_state elasticity expert_parallel
    flops_profiler fp16 gradient_accumulation_steps gradient_allreduce_op gradient_clipping
    gradient_predivide_factor hybrid_engine log_level managed_gradient_accumulation
    memory_breakdown monitor_config optimizer pipeline prescale_gradients scheduler
    seq_parallel_communication_data_type steps_per_print tensor_parallel tensorboard timers
    torch_autocast train_batch_size train_micro_batch_size_per_gpu use_data_before_expert_parallel
    wall_clock_breakdown wandb weight_quantization zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer zero_optimization
"""
_ZERO_KEYS = """
    allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients
    elastic_checkpoint enable_sanity_checks ignore_unused_parameters leaf_module legacy_stage1
    load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear offload_optimizer
    offload_param overlap_comm override_module_apply parameter_alignment
    pipeline_loading_checkpoint reduce_bucket_size reduce_scatter reflow
    retain_gpu_grad_partition_until_step round_robin_gradients save_muon_momentum_buffer_in_memory
    stage stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save
    stage3_max_live_parameters stage3_max_reuse_distance stage3_model_persistence_threshold
    stage3_module_granularity_threshold stage3_param_persistence_threshold
    stage3_prefetch_bucket_size stage3_use_all_reduce_for_fetch_params sub_group_size
    use_multi_rank_bucket_allreduce zenflow zero_hpz_partition_size zero_quantized_gradients
    zero_quantized_nontrainable_weights zero_quantized_weights
"""
_SCALING_KEYS = """
    enabled loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
    min_loss_scale
"""
_OFFLOAD_KEYS = "device nvme_path buffer_count pin_memory"
_KEYS = {
    "": _TOP_LEVEL_KEYS,
    "zero_optimization": _ZERO_KEYS,
    "zero_optimization.offload_optimizer": f"""
        {_OFFLOAD_KEYS} pipeline_read pipeline_write fast_init ratio super_offload
        cpuadam_cores_perc
    """,
    "zero_optimization.offload_param": f"{_OFFLOAD_KEYS} buffer_size max_in_cpu",
    "fp16": f"{_SCALING_KEYS} auto_cast fp16_master_weights_and_grads",
    "bf16": f"""
        {_SCALING_KEYS} immediate_grad_update check_grad_overflow bf16_master_weights_and_grads
        bf16_optimizer_states
    """,
    "torch_autocast": "enabled dtype lower_precision_safe_modules",
    "optimizer": "type params legacy_fusion",
    "scheduler": "type params",
}
_FREE_FORM_BLOCKS = ("amp", "data_types", "optimizer.params", "scheduler.params")
_RENAMED = {
    "bfloat16": "bf16",
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "stage3_param_persitance_threshold": "stage3_param_persistence_threshold",
}


def load(given: str | dict[str, Any] | None) -> tuple[str, Any]:
    """A name for the config's source, and a copy of the config with its keys checked."""
    source = given if isinstance(given, str) else "strategy.config"
    config = _parse(given) if isinstance(given, str) else copy.deepcopy(given or {})
    config = _normalised(source, config)
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if isinstance(zero, bool):
        config["zero_optimization"] = {"stage": int(zero)}
    elif isinstance(zero, dict):
        _modernise_offload(zero)
    _check_keys(source, config, "")
    for key in ("comms_config", "monitor_config"):
        if key in config:
            notice(f"DeepSpeed does not read {key}.")
    return source, config


def _parse(name: str) -> Any:
    require("a DeepSpeed config file", "hjson")
    import hjson  # DeepSpeed's own reader, which allows comments

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if key in block:
                raise Refusal(f"{name} has the key {key} twice.\nKeep one of them.")
            block[key] = value
        return block

    text = read_config(existing_file("strategy.config", name))
    if not text.strip():
        raise Refusal(f"{name} is empty.\nWrite the config again, or leave strategy.config out.")
    try:
        config = hjson.loads(text, object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as error:
        raise _not_json(name, text, error) from None
    except RecursionError:
        raise too_deep(name) from None
    check_size(name, config)
    return config


def _not_json(name: str, text: str, error: Any) -> Refusal:
    """The error for a file that hjson rejects.

    hjson reads a bare word as text up to the line's end, and so reports a later line than the
    faulty one.
    """
    if bare := re.search(r'"(\w+)"\s*:\s*(?!true|false|null)([A-Za-z_$<][^\s,]*).*["}]', text):
        line = text.count("\n", 0, bare.start()) + 1
        return Refusal(
            f"{name}, line {line}: {bare[1]} is {bare[2]}, which is not a JSON value.\n"
            'Write a number, true, false, or text in quotes such as "auto".'
        )
    line = min(error.lineno, len(text.rstrip().splitlines()))
    return Refusal(f"{name}, line {line}: it is not JSON ({error.msg}).")


def unchecked_blocks(config: dict[str, Any]) -> dict[str, Any]:
    """The blocks whose keys only the engine knows."""
    return {
        key: block for key, block in config.items() if isinstance(block, dict) and key not in _KEYS
    }


def _normalised(source: str, value: Any) -> Any:
    """Old names become new ones, and sizes such as 5e8 become whole numbers."""
    if isinstance(value, dict):
        block = {}
        for name, item in value.items():
            new = _RENAMED.get(name, name)
            if new != name and new in value:
                raise Refusal(
                    f"{source} has both {name} and {new}, which are one key.\nKeep {new}."
                )
            block[new] = _normalised(source, item)
        return block
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _modernise_offload(zero: dict[str, Any]) -> None:
    pinned = zero.pop("cpu_offload_use_pin_memory", False)
    for old, new in (
        ("cpu_offload", "offload_optimizer"),
        ("cpu_offload_param", "offload_param"),
        ("cpu_offload_params", "offload_param"),
    ):
        if zero.pop(old, False):
            zero.setdefault(new, {"device": "cpu", "pin_memory": pinned})
    for key in [key for key in zero if f"stage3_{key}" in _ZERO_KEYS.split()]:
        zero[f"stage3_{key}"] = zero.pop(key)


def _check_keys(source: str, block: Any, path: str) -> None:
    """Refuse an unknown key, which DeepSpeed itself would silently ignore."""
    if not isinstance(block, dict):
        raise Refusal(f"{source}: {path or 'the config'} must be a mapping, {{...}}; got {block}.")
    if path in _FREE_FORM_BLOCKS:
        return
    known = _KEYS[path].split()
    for key, value in list(block.items()):
        full = f"{path}.{key}" if path else key
        if key not in known:
            fix = suggest(key, known) if nearest(key, known) else "Remove it."
            raise Refusal(f"{source}: DeepSpeed has no key {full}.\n{fix}")
        if value is None:
            del block[key]
        elif full in _KEYS or full in _FREE_FORM_BLOCKS:
            _check_keys(source, value, full)
