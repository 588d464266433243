import jax
import jax.numpy as jnp
import pytest

from robust_vit_jax.planning.counts import Traffic, count_traffic
from robust_vit_jax.runtime.flops import count_flops
from tests.oracles import timm_model
from tests.support import tiny_model

PROGRAM = """
%part (all: bf16[10,8], at: s32[]) -> f32[1,8] {
  %all = bf16[10,8]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %zero = s32[] constant(0)
  %row = bf16[1,8]{1,0} dynamic-slice(%all, %at, %zero), dynamic_slice_sizes={1,8}
  ROOT %wide = f32[1,8]{1,0} convert(%row)
}

%body (carry: (bf16[10,8], s32[])) -> (bf16[10,8], s32[]) {
  %carry = (bf16[10,8]{1,0}, s32[]) parameter(0)
  %x = bf16[10,8]{1,0} get-tuple-element(%carry), index=0
  %i = s32[] get-tuple-element(%carry), index=1
  %one = f32[1,8]{1,0} fusion(%x, %i), kind=kLoop, calls=%part
  ROOT %next = (bf16[10,8]{1,0}, s32[]) tuple(%x, %i)
}

ENTRY %main (a: bf16[10,4], b: bf16[4,8], n: s32[]) -> (bf16[10,8], s32[]) {
  %a = bf16[10,4]{1,0} parameter(0)
  %b = bf16[4,8]{1,0} parameter(1)
  %n = s32[] parameter(2)
  %gemm = (bf16[10,8]{1,0}, s8[4096]{0}) custom-call(%a, %b), custom_call_target="__cublas$gemm"
  %product = bf16[10,8]{1,0} get-tuple-element(%gemm), index=0
  %start = (bf16[10,8]{1,0}, s32[]) tuple(%product, %n)
  ROOT %loop = (bf16[10,8]{1,0}, s32[]) while(%start), condition=%test, body=%body, LENGTH
}
"""


def test_traffic_is_what_each_kernel_reads_and_writes():
    matmul, row = 2 * (40 + 32 + 80), 2 * 8 + 4 + 4 * 8
    known = PROGRAM.replace("LENGTH", 'backend_config={"known_trip_count":{"n":"7"}}')
    assert count_traffic(known) == Traffic(matmul + 7 * row, kernels=8)
    assert count_traffic(PROGRAM) == Traffic(matmul + row, kernels=2, unknown_loops=1)


@pytest.mark.parametrize("kind", ["swin", "resnet18"])
def test_flops_are_pytorchs_count(kind):
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = tiny_model(kind)
    theirs = timm_model(kind)
    x = torch.zeros(2, 3, *model.input_shape[:2], requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        theirs.requires_grad_(False)(x).sum().backward()
    gradient = jax.jit(jax.value_and_grad(lambda x: model(x).sum()))
    found = count_flops(gradient.trace(jnp.zeros((2, *model.input_shape))))
    assert found == pytest.approx(counter.get_total_flops(), rel=0.01)
