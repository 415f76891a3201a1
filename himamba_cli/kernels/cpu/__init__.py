"""The CPU backend."""

from himamba_cli.kernels.reference import Backend


class CpuBackend(Backend):
    name = "cpu"
