"""Each fast path matches the eager float32 path, as far as a CPU can run it."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.tiny_release import TINY_CHECKPOINT, load_golden, load_golden_model
from ugg4d import UserError
from ugg4d.model import memory_plan, runner
from ugg4d.model.config import STREAMS
from ugg4d.model.fp8 import Fp8Linear
from ugg4d.model.loading import load_model
from ugg4d.model.memory_plan import GB, MemoryPlan, compute_block_bytes
from ugg4d.model.release import create_release_config
from ugg4d.model.runner import MIN_COMPILE_FLOPS, Runner
from ugg4d.model.torch_loading import open_model
from ugg4d.model.transformer import Transformer
from ugg4d.model.weights import build_transformer
from ugg4d.options import LoadOptions

CPU = torch.device("cpu")
INPUTS = {name: torch.from_numpy(array) for name, array in load_golden("denoiser").items()}
LATENTS = {name: INPUTS[name] for name in STREAMS}
LEVELS = dict(zip(STREAMS, (INPUTS["timesteps"] / 1000).chunk(3, 1), strict=True))

parametrize_prompt = pytest.mark.parametrize("text", [None, INPUTS["text"][:1]], ids=["no prompt", "prompt"])


def predict_velocity(runner, text=None, outputs=STREAMS):
    return runner.prepare(LATENTS, text)(LATENTS, LEVELS, outputs)


def create_runner(**options):
    return Runner(load_golden_model().transformer, CPU, LoadOptions(**options))


def compute_relative_error(outputs, text=None):
    actual, eager = (torch.cat(list(x.values()), 1) for x in (outputs, predict_velocity(create_runner(), text)))
    return ((actual - eager).norm() / eager.norm()).item()


def test_omitting_output_stream_leaves_other_streams_unchanged():
    all_streams, subset = predict_velocity(create_runner()), predict_velocity(create_runner(), outputs=("ray", "depth"))
    torch.testing.assert_close(subset, {name: all_streams[name] for name in ("ray", "depth")})


def test_no_prompt_matches_zero_text_embedding():
    assert compute_relative_error(predict_velocity(create_runner()), torch.zeros(1, 512, 40)) < 1e-5


def test_cudnn_attention_has_no_effect_on_cpu():
    assert compute_relative_error(predict_velocity(create_runner(cudnn_attention=True))) == 0


@pytest.mark.parametrize(("precision", "max_error"), [("bfloat16", 0.01), ("fp8", 0.06)])
def test_low_precision_error_is_bounded(precision, max_error):
    model = load_model(TINY_CHECKPOINT, LoadOptions(device="cpu", precision=precision))
    assert 0 < compute_relative_error(predict_velocity(model.runner)) < max_error
    assert model.transformer.blocks[1].experts["ray"].up.weight.element_size() == (1 if precision == "fp8" else 2)


@pytest.fixture
def compile_with(monkeypatch):
    """Return a function that replaces the compile backend, because Inductor takes a minute."""
    torch.compiler.reset()
    compile_ = torch.compile
    return lambda backend: monkeypatch.setattr(torch, "compile", partial(compile_, backend=backend, fullgraph=True))


def test_all_blocks_compile_to_one_graph_without_breaks(compile_with):
    graphs, text = [], INPUTS["text"][:1]
    compile_with(lambda graph, inputs: graphs.append(graph) or graph.forward)
    assert compute_relative_error(predict_velocity(create_runner(compile="always"), text), text) < 1e-5
    assert len(graphs) == 1


def test_compiled_fp8_with_scalar_scales_matches_row_scales(monkeypatch):
    generator, linear = torch.Generator().manual_seed(0), torch.nn.Linear(64, 32).bfloat16().requires_grad_(False)
    linear.weight *= torch.logspace(-1, 1, 32)[:, None]
    x = (torch.randn(2, 8, 64, generator=generator) * torch.logspace(-2, 2, 8)[:, None]).bfloat16()
    layer = Fp8Linear(linear)
    expected = layer(x).float()
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert ((layer(x) - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.01


def test_fused_gelu_matches_separate_gelu(monkeypatch):
    expected = predict_velocity(create_runner())
    for block in load_golden_model().transformer.blocks:
        for expert in block.experts.values():
            monkeypatch.setattr(expert, "fuses_gelu", True)
    actual = predict_velocity(create_runner())
    # The CPU's kernel is the exact GELU, which differs from the tanh form by up to 5e-4.
    assert 0 < max((actual[name] - expected[name]).abs().max() for name in STREAMS) < 2e-3


def test_compile_failure_falls_back_to_eager(compile_with, monkeypatch):
    def fail_compilation(graph, inputs):
        raise RuntimeError("no C compiler")

    compile_with(fail_compilation)
    broken = create_runner(compile="always")
    with pytest.warns(UserWarning, match="running uncompiled") as warned:
        assert [compute_relative_error(predict_velocity(broken)) for _ in range(2)] == [0, 0]
    assert sum("uncompiled" in str(warning.message) for warning in warned) == 1


def test_only_long_gpu_job_is_compiled():
    assert not create_runner().may_compile
    assert Runner(load_golden_model().transformer, torch.device("cuda")).may_compile
    call = create_release_config().transformer.count_flops(4536)
    assert call == pytest.approx(41.8e12, rel=0.01)
    assert 80 * call < MIN_COMPILE_FLOPS["fp8"] < MIN_COMPILE_FLOPS["bfloat16"] < 16 * 80 * call
    assert not create_runner().prepare(LATENTS, call_count=80).should_compile
    assert create_runner().prepare(LATENTS, call_count=10**12).should_compile


def test_cuda_graph_replays_new_inputs_and_preserves_earlier_outputs(monkeypatch):
    captures = []

    def capture(run, device):
        outputs = run()
        captures.append(outputs)
        return lambda: [outputs[name].copy_(x) for name, x in run().items()], outputs

    monkeypatch.setattr(runner, "capture_cuda_graph", capture)
    graph_runner = Runner(load_golden_model().transformer, torch.device("cuda"), LoadOptions(cuda_graphs=True))
    forward, eager = graph_runner.prepare(LATENTS), create_runner().prepare(LATENTS)
    calls = [
        (
            {name: x[rows] for name, x in LATENTS.items()},
            {name: x[rows] for name, x in LEVELS.items()},
            STREAMS,
        )
        for rows in ([0, 1], [1, 0], [1])
    ]
    torch.testing.assert_close([forward(*call) for call in calls], [eager(*call) for call in calls])
    assert len(captures) == 2


def create_seven_block_model():
    config = replace(load_golden_model().config.transformer, layers=7)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return config, list(Transformer(config).state_dict().items())


@parametrize_prompt
@pytest.mark.parametrize(("fp8", "streamed"), [(False, {6}), (False, set(range(7))), (True, {0, 2, 3, 6})])
def test_streamed_blocks_match_resident_blocks(text, fp8, streamed):
    config, weights = create_seven_block_model()
    resident = MemoryPlan(CPU, torch.bfloat16 if fp8 else torch.float32, fp8)
    expected = predict_velocity(Runner(resident.build_transformer(config, weights), CPU), text)
    transformer = replace(resident, streamed_blocks=frozenset(streamed)).build_transformer(config, weights)
    for index in streamed:
        block = transformer.blocks[index]
        block.register_forward_pre_hook(lambda module, inputs, host=block: pytest.fail() if module is host else None)
    streaming = Runner(transformer, CPU, streamed_blocks=frozenset(streamed))

    for _ in range(2):
        torch.testing.assert_close(predict_velocity(streaming, text), expected, atol=0, rtol=0)


def test_block_callback_runs_before_next_block_is_read():
    config, weights, _ = open_model(TINY_CHECKPOINT)
    events = []

    def record_reads():
        for name, tensor in weights:
            events.append(name)
            yield name, tensor

    build_transformer(config.transformer, record_reads(), CPU, torch.bfloat16, lambda index, _: events.append(index))
    assert not any(str(name).startswith("blocks.1.") for name in events[: events.index(0)])
    assert events[-1] == 1


@pytest.fixture
def plan(monkeypatch):
    """Return a function that plans the full-size release for `gpu` and `host` GB of free memory."""

    def plan(gpu, host=64, fp8_runs=True, **options):
        monkeypatch.setattr(memory_plan, "get_free_gpu_bytes", lambda device: gpu * GB)
        monkeypatch.setattr(memory_plan, "select_fast_dtype", lambda device: torch.bfloat16)
        monkeypatch.setattr(memory_plan, "diagnose_fp8", lambda device: None if fp8_runs else "not built")
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host * GB))
        return MemoryPlan.from_config(create_release_config(), torch.device("cuda"), LoadOptions(**options))

    return plan


@pytest.mark.parametrize("gpu", [8, 16, 24])
def test_small_gpu_streams_excess_blocks(plan, gpu):
    streamed = plan(gpu).streamed_blocks
    resident_bytes = (30 - len(streamed) + 2) * compute_block_bytes(create_release_config().transformer, torch.bfloat16)
    assert gpu - 6 < resident_bytes / GB < gpu - 4
    assert streamed <= set(range(30))
    assert plan(80, gpu_memory=gpu).streamed_blocks == streamed


def test_plan_streams_only_if_needed_and_rejects_insufficient_memory(plan):
    assert not plan(32).streamed_blocks
    assert [p.batches_guidance for p in (plan(32), plan(24), plan(32, precision="fp8"))] == [False, True, True]
    assert not plan(24, precision="fp8").streamed_blocks
    assert plan(24, preset="fastest").fp8
    assert not plan(24, preset="fastest", precision="bfloat16").fp8
    with pytest.raises(UserError, match=r"at least 6\.5 GB of GPU memory"):
        plan(6)
    with pytest.raises(UserError, match=r"of host memory.*--precision fp8"):
        plan(16, host=8)


def test_preset_disables_fp8_if_kernel_fails(plan):
    assert plan(32, preset="fastest", fp8_runs=False) == plan(32, precision="bfloat16")
    with pytest.raises(UserError, match=r"fp8 does not run on cuda \(not built\)"):
        plan(32, precision="fp8", fp8_runs=False)


def test_out_of_memory_error_names_gpu_memory_flag(monkeypatch):
    def raise_out_of_memory(*inputs, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(load_golden_model().transformer, "forward", raise_out_of_memory)
    with pytest.raises(UserError, match="--gpu-memory"):
        predict_velocity(create_runner())
