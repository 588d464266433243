"""The GPUs that a run can be planned for."""

import dataclasses
from typing import NamedTuple


class Peak(NamedTuple):
    """The TFLOP/s of dense products. A card that lacks a precision computes it in float32."""

    float32: float
    tensorfloat32: float
    float16: float
    bfloat16: float


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A GPU's specifications, from NVIDIA's data sheets and XLA's device descriptions.

    Attributes:
        memory: the device memory in bytes.
        bandwidth: the memory bandwidth in bytes per second.
        capability: the CUDA compute capability, in XLA's text format.
        cores: the number of streaming multiprocessors.
        lanes: the floating-point units of one core.
        threads: the most threads that one core holds.
        cache: the L2 cache in bytes.
        shared_memory: one core's shared memory in bytes.
    """

    title: str
    memory: int
    bandwidth: float
    teraflops: Peak
    capability: str
    cores: int
    lanes: int
    threads: int
    gigahertz: float
    cache: int
    shared_memory: int

    def peak(self, precision: str) -> float:
        return 1e12 * float(getattr(self.teraflops, precision))


_MIB = 2**20
# fmt: off
_A100 = Gpu("A100 SXM 80 GB", 81_158 * _MIB, 2.039e12, Peak(19.5, 156, 312, 312),
            "major: 8", 108, 64, 2048, 1.41, 40 * _MIB, 164 * 1024)
GPUS = {
    "h100": Gpu("H100 SXM", 81_008 * _MIB, 3.352e12, Peak(67, 495, 989, 989),
                "major: 9 feature_extension: ACCELERATED_FEATURES",
                132, 128, 2048, 1.98, 50 * _MIB, 228 * 1024),
    "a100": _A100,
    "a100-40gb": dataclasses.replace(
        _A100, title="A100 SXM 40 GB", memory=40_337 * _MIB, bandwidth=1.555e12),
    "l4": Gpu("L4", 22_478 * _MIB, 0.3e12, Peak(30.3, 60, 121, 121),
              "major: 8 minor: 9", 58, 128, 1536, 2.04, 48 * _MIB, 100 * 1024),
    "t4": Gpu("T4", 14_912 * _MIB, 0.32e12, Peak(8.1, 8.1, 65, 8.1),
              "major: 7 minor: 5", 40, 64, 1024, 1.59, 4 * _MIB, 64 * 1024),
}
# fmt: on


def describe_for_xla(gpu: Gpu) -> str:
    """Returns the GPU as the text of XLA's GpuTargetConfigProto.

    The memory is given no practical limit, because XLA would otherwise recompute activations to
    make a step fit.
    """
    return f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {gpu.title}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ {gpu.capability} }}
            core_count: {gpu.cores} fpus_per_core: {gpu.lanes} clock_rate_ghz: {gpu.gigahertz}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {gpu.threads}
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            shared_memory_per_block: 49152 shared_memory_per_core: {gpu.shared_memory}
            shared_memory_per_block_optin: {gpu.shared_memory - 1024}
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            device_memory_size: {2**44} memory_bandwidth: {gpu.bandwidth:.0f}
            l2_cache_size: {gpu.cache}
        }}"""
