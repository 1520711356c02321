"""`inspect` finds each leak at its line, and nothing in clean code."""

import copy
from xml.etree import ElementTree

import gpytorch
import pytest
import torch
from support import leaky
from support.leak_subjects import Calling, marked_line, subject
from support.oracles import close

import covary

PAIRS = [
    (kind, *(case if isinstance(case, tuple) else (case, f"{case}_mended")))
    for kind, cases in leaky.CASES.items()
    for case in cases
]


@pytest.fixture(autouse=True)
def visible_weights(monkeypatch):
    monkeypatch.setattr(leaky, "WEIGHTS", leaky.WEIGHTS.clone())  # the original is hidden by gc.freeze


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kind", "faulty", "mended"), PAIRS)
def test_a_leak_is_found_at_its_line_and_its_correction_is_clean(kind, faulty, mended, default):
    torch.set_default_dtype(default)
    (leak,) = covary.inspect(subject(faulty), torch.rand(4, 3)).leaks
    assert (leak.kind, leak.file, leak.line) == (kind, leaky.__file__, marked_line(faulty))
    assert f"leaky.py:{leak.line}" in str(leak) and leak.fix in str(leak) and "# leak" in str(leak)
    report = covary.inspect(subject(mended), torch.rand(4, 3))
    assert report.leaks == report.notes == []


@pytest.mark.parametrize("older_torch", [False, True])
@pytest.mark.parametrize(
    "run", [lambda y, _: y.backward(), lambda y, _: torch.autograd.backward([y]), torch.autograd.grad]
)
def test_every_way_into_a_backward_pass_is_watched(run, older_torch, monkeypatch):
    if older_torch:
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)

    def leaks(kind):
        report = covary.inspect(lambda x: run(kind.Function.apply(x).sum(), x), torch.rand(3, requires_grad=True))
        return [leak.line for leak in report.leaks]

    assert leaks(leaky.Backward) == [marked_line("Backward")]
    assert leaks(leaky.OwnBackward) == []


def traced(function):
    return torch.jit.trace(function, torch.rand(4, 3))


def exported(function):
    module = function if isinstance(function, torch.nn.Module) else Calling(function)
    return torch.export.export(module, (torch.rand(4, 3),), strict=module is not function)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("capture", [traced, exported, lambda function: Calling(traced(Calling(function)))])
def test_a_graph_s_devices_and_constants_are_found(capture):
    for name, kind in [("factory", "baked device"), ("default_dtype", "baked device"), ("Attribute", "device")]:
        leaks = covary.inspect(capture(subject(name)), torch.rand(4, 3)).leaks
        assert (kind, marked_line(name)) in [(leak.kind, leak.line) for leak in leaks]
    for clean in (subject("Buffer").eval(), lambda x: x + x.new_ones(3) * 2 + torch.ones_like(x)):
        report = covary.inspect(capture(clean), torch.rand(4, 3))
        assert report.leaks == [] and report.operations[-1].shape == report.outputs[0].shape == (4, 3)


def test_a_scripted_function_may_name_its_input_s_device():
    assert covary.inspect(torch.jit.script(leaky.default_dtype_mended)).leaks == []
    assert [leak.line for leak in covary.inspect(torch.jit.script(leaky.factory)).leaks] == [marked_line("factory")]


def test_operations_and_constants_are_listed_printed_and_drawn(tmp_path, float32):
    report = covary.inspect(leaky.Attribute(), torch.rand(4, 3))
    assert [(op.operator, op.shape, op.dtype, op.device, op.source.line) for op in report.operations] == [
        (name, (4, 3), "float32", "cpu", marked_line("Attribute")) for name in ("linear", "mul")
    ]
    assert [value.name for value in report.constants] == ["layer.weight", "layer.bias", "Attribute.mask"]
    assert any(line.startswith("!") and "Attribute.mask" in line for line in str(report).splitlines())
    report.draw(tmp_path / "graph.svg")
    texts = [(node.get("fill"), node.text) for node in ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}text")]
    assert ["mask" in text for _, text in texts] == [colour != texts[0][0] for colour, _ in texts]
    with pytest.raises(ValueError, match=r"\.svg or \.dot"):
        report.draw(tmp_path / "graph.png")


def test_a_training_step_is_taken_once_and_only_once(float32):
    def stepper(model):
        optimiser = torch.optim.Adam(model.parameters())

        def step(x):
            optimiser.zero_grad()
            model.last = model(x)
            model.last.square().mean().backward()
            optimiser.step()

        return step

    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)), torch.rand(4, 3)
    twin = copy.deepcopy(model)
    report = covary.inspect(stepper(model), x)
    stepper(twin)(x)
    assert report.leaks == report.notes == [] and model.last.dtype == torch.float32
    close(model.state_dict(), twin.state_dict())


def test_a_module_is_left_as_after_one_call():
    class Logging(leaky.OwnBackward):
        def forward(self, x):
            self.seen.append(torch.rand(3, generator=self.generator))
            self.calls += 1
            return super().forward(x)

    model, twin, x = Logging(), Logging(), torch.rand(4, 3)
    for module in (model, twin):
        module.seen, module.calls, module.generator = [], 0, torch.Generator().manual_seed(0)
    covary.inspect(model, x)
    twin(x)
    assert model.calls == len(model.seen) == 1 and torch.equal(model.generator.get_state(), twin.generator.get_state())
    close(model.weight.grad, twin.weight.grad)


def test_tensors_inside_an_argument_are_inputs():
    batch = leaky.Pair(torch.rand(3), {"mask": torch.rand(3)})
    report = covary.inspect(lambda batch: batch.first * batch.second["mask"], batch)
    assert report.leaks == [] and [value.name for value in report.inputs] == ["batch.first", "batch.second['mask']"]
    assert len(covary.inspect(lambda batch: batch.first * leaky.WEIGHTS, batch).leaks) == 1


def test_another_package_s_branches_are_only_noted():
    report = covary.inspect(gpytorch.kernels.RBFKernel().forward, torch.rand(4, 3), torch.rand(4, 3))
    assert "branch" in [leak.kind for leak in report.leaks]
    kernel = gpytorch.kernels.RBFKernel()
    report = covary.inspect(lambda x: kernel(x).to_dense(), torch.rand(4, 3))
    assert report.leaks == [] and "inside gpytorch" in report.notes[0]


def test_the_function_s_own_error_is_raised():
    with pytest.raises(RuntimeError, match="size"):
        covary.inspect(lambda x: x + x.T, torch.rand(4, 3))
    with pytest.raises(TypeError, match="not int"):
        covary.inspect(3)


@pytest.mark.parametrize(("name", "count"), [("Attribute", 1), ("Buffer", 0), ("factory", 1)])
def test_a_program_s_module_has_the_program_s_leaks(name, count):
    program = exported(subject(name))
    expected = [(leak.kind, leak.source) for leak in covary.inspect(program).leaks]
    found = covary.inspect(program.module(), torch.rand(4, 3)).leaks
    assert [(leak.kind, leak.source) for leak in found] == expected and len(found) == count
