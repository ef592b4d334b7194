"""How the torch back end runs a trace."""

from dataclasses import dataclass

from treadle.options.loading import KvTypes


@dataclass(frozen=True, kw_only=True)
class TorchSettings:
    """The load options that concern it, as plain values that can be sent to another process."""

    device: str = "cpu"  # "cpu", "mps" or "cuda:N"
    dtype: str = "f32"  # of weights that are not quantised, and of what products read
    kv_types: KvTypes = KvTypes("f16", "f16")  # noqa: RUF009 (it is immutable)
    kernels: str = "plain"
    threads: int = 1  # for what runs on the host
    device_sampling: bool = True  # if not, logits go to the host and the native sampler
    persistent_buffers: bool = True  # if not, each step's inputs are new tensors
    decode_graphs: bool = False
    prefill_graphs: bool = False
    compile_level: int = 0
    decode_padding: int = 1  # a decode step's sequences are padded to a multiple of this
    prefill_padding: int = 1  # and any other step's tokens to a multiple of this

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")
