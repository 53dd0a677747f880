"""The transformer's fast paths: compiled blocks, streamed blocks, cuDNN attention and CUDA graphs."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ugg4d.model.block import Block, Tokens
from ugg4d.model.fp8 import Fp8Linear
from ugg4d.model.latents import Guide, Latents, NoiseLevels
from ugg4d.model.streaming import StreamedBlocks
from ugg4d.model.transformer import BlockCall, Conditioning, Transformer
from ugg4d.options import LoadOptions
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.errors import explain_out_of_memory
from ugg4d.runtime.torch_compile import compile_if_possible

MIN_COMPILE_FLOPS = {"bfloat16": 4e16, "fp8": 1.5e16}
"""The work that repays compiling, which takes 13 s on an H100.

It saves 13 ms on a call of 41.8 TFLOP in bfloat16. For FP8 the saving is estimated at 35 ms, from memory traffic.
"""

_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def run_block(block: Block, *inputs: Any) -> dict[str, Tokens]:
    """The function that is compiled. `block` is an argument, so all blocks share one compilation."""
    return block(*inputs)


class Runner:
    """Runs `transformer` according to `options`, with `streamed_blocks` in host memory."""

    def __init__(
        self,
        transformer: Transformer,
        device: torch.device,
        options: LoadOptions = LoadOptions(),
        streamed_blocks: frozenset[int] = frozenset(),
    ) -> None:
        self.transformer, self.options = transformer, options
        self.blocks: Iterable[Block] = transformer.blocks
        if streamed_blocks:
            self.blocks = StreamedBlocks(transformer.blocks, streamed_blocks, device)
        self.uses_cuda_graphs = options.cuda_graphs and device.type == "cuda" and not streamed_blocks
        self.may_compile = options.compile == "always" or (options.compile == "auto" and device.type == "cuda")

    @cached_property
    def compiled_block(self) -> BlockCall:
        return compile_if_possible(run_block, dynamic=False)

    @torch.no_grad()
    def prepare(
        self,
        latents: Latents,
        text: Float[Tensor, "1 L text_width"] | None = None,
        guide: Guide | None = None,
        call_count: float = 1,
    ) -> "WindowForward":
        """Return the forward pass for a window with the shapes of `latents`, and about `call_count` calls ahead."""
        conditioning = self.transformer.prepare_conditioning(latents, text, guide, blocks=self.blocks)
        return WindowForward(self, conditioning, call_count)


class WindowForward:
    """The transformer's forward pass, bound to one window's conditioning."""

    def __init__(self, runner: Runner, conditioning: Conditioning, call_count: float) -> None:
        self._runner, self._conditioning = runner, conditioning
        self.token_count = sum(cos.shape[0] * cos.shape[1] for cos, _ in conditioning.ropes.values())
        # Earlier windows are not counted, so that a seed's result does not depend on previous jobs.
        flops = call_count * runner.transformer.config.count_flops(self.token_count)
        is_fp8 = isinstance(runner.transformer.blocks[0].experts["rgb"].up, Fp8Linear)
        self.should_compile = (
            flops >= MIN_COMPILE_FLOPS["fp8" if is_fp8 else "bfloat16"] or runner.options.compile == "always"
        )
        self._graph: tuple[object, CudaGraph] | None = None

    @explain_out_of_memory()
    @torch.no_grad()
    def __call__(self, latents: Latents, levels: NoiseLevels, outputs: tuple[str, ...]) -> Latents:
        run = partial(self._run, outputs=outputs)
        if not self._runner.uses_cuda_graphs:
            return run(latents, levels)
        key = (len(latents["rgb"]), outputs)
        if self._graph is None or self._graph[0] != key:
            self._graph = (key, CudaGraph(run, latents, levels))
        return self._graph[1](latents, levels)

    def _run(self, latents: Latents, levels: NoiseLevels, outputs: tuple[str, ...]) -> Latents:
        runner = self._runner
        forward = partial(runner.transformer, latents, levels, self._conditioning, outputs)
        with self._select_attention_backend():
            if runner.may_compile and self.should_compile:
                return forward(blocks=(partial(runner.compiled_block, block) for block in runner.blocks))
            return forward(blocks=runner.blocks)

    def _select_attention_backend(self) -> AbstractContextManager[Any]:
        if self._runner.options.cudnn_attention:
            return sdpa_kernel(_CUDNN_FIRST, set_priority=True)
        return nullcontext()


class CudaGraph:
    """A forward pass that is captured once and replayed on new inputs, without per-kernel Python overhead."""

    def __init__(self, run: Callable[[Latents, NoiseLevels], Latents], latents: Latents, levels: NoiseLevels) -> None:
        self._inputs = (_clone_tensors(latents), _clone_tensors(levels))
        self._replay, self._outputs = capture_cuda_graph(partial(run, *self._inputs), latents["rgb"].device)

    def __call__(self, latents: Latents, levels: NoiseLevels) -> Latents:
        for captured, current in zip(self._inputs, (latents, levels), strict=True):
            for name, tensor in captured.items():
                tensor.copy_(current[name])
        self._replay()
        return _clone_tensors(self._outputs)


def capture_cuda_graph(run: Callable[[], Latents], device: torch.device) -> tuple[Callable[[], None], Latents]:
    """Return a function that replays the kernels of `run`, and the tensors that it writes to."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        run()  # warm-up: compilation and autotuning cannot be captured
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = run()
    return graph.replay, outputs


def _clone_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}
