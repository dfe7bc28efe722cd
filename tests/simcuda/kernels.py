"""A CUDA kernel for each operator: the CPU's, or one written here where the two differ."""

import warnings
from functools import partial

import torch
import torch.backends.cudnn.rnn
from torch.nn.attention import SDPBackend

from .native import library

aten = torch.ops.aten
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

# These change only how a tensor sees its memory.
_VIEWS = {
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_set_to", "set_.source_Tensor", "set_.source_Storage"),
}
# These have no kernel of the CPU's own, and on a GPU would choose among cuDNN's.
_CHOOSING = {"convolution", "convolution_backward"}
_overrides = torch.library.Library("aten", "IMPL")


def install() -> None:
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short = name.partition("::")
        is_on_cpu = has_kernel(name, "CPU") or short in _CHOOSING
        if namespace == "aten" and is_on_cpu and not has_kernel(name, "CUDA"):
            library.borrow_cpu_kernel(short.encode(), short not in _VIEWS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are being replaced
        # Above autograd, which so differentiates their parts, and below it for inference mode.
        for key in ("AutogradCUDA", "CUDA"):
            _overrides.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
            _overrides.impl("_thnn_fused_gru_cell", _gru_cell, key)
            _overrides.impl("scaled_dot_product_attention", _attention, key)
            _overrides.impl("softmax.int", partial(_softmax, aten._softmax), key)
            _overrides.impl("log_softmax.int", partial(_softmax, aten._log_softmax), key)
    _pretend_cudnn_for_rnns()
    torch.histc = _histc
    # The fused inference path of torch's transformer layers makes nested tensors, which it lacks.
    torch.backends.mha.get_fastpath_enabled = lambda: False


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    reset_x, update_x, new_x = _biased(input_gates, input_bias).chunk(3, 1)
    reset_h, update_h, new_h = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return new + (update_x + update_h).sigmoid() * (hidden - new), new


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Fused where the CPU has that, so that it keeps no scores and has no second derivative."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    choice = SDPBackend.MATH  # under torch.compile, whose symbolic sizes the CPU's choice refuses
    if torch._guards.TracingContext.try_get() is None:
        with torch._C._DisableTorchDispatch():
            choice = SDPBackend(torch._fused_sdp_choice(*arguments, **options))
    learns_mask = attn_mask is not None and attn_mask.requires_grad  # as T5's position bias does
    if choice != SDPBackend.FLASH_ATTENTION or learns_mask:
        return aten._scaled_dot_product_attention_math(*arguments, **options)[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]


def _softmax(operator, values, dim, dtype=None):
    """On CUDA, torch would ask one kernel to take fp16 and give fp32, which the CPU's refuses."""
    return operator(values.to(dtype or values.dtype), dim, False)


def _pretend_cudnn_for_rnns() -> None:
    """`flatten_parameters` then moves an RNN's weights into one new buffer, as cuDNN's does."""

    def flatten(weights, *_):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            flat = torch.cat([weight.reshape(-1) for weight in weights])
            parts = flat.split([weight.numel() for weight in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.set_(part.view_as(weight))

    torch.backends.cudnn.rnn.get_cudnn_mode = lambda mode: 0
    torch.backends.cudnn.m.is_acceptable = lambda tensor: tensor.is_cuda
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch._cudnn_rnn_flatten_weight = flatten


def _histc(values, *args, histc=torch.histc, **kwargs):
    """CUDA's also counts integers, which transformers' experts rely on."""
    if values.is_cuda:
        return histc(values.double(), *args, **kwargs).to(values.dtype)
    return histc(values, *args, **kwargs)
