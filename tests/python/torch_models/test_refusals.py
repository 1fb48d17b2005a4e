"""What a trace cannot honour is named, with its place, and is never silently frozen."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fedlane.errors import FedlaneWarning, ModelError
from fedlane.learning import models
from torch_models import harness, tables
from torch_models.harness import floats, integers, probe_loss, with_linear

X, Y = floats(5, 4), integers(3, 5)
LOSS = nn.CrossEntropyLoss()


def test_one_error_lists_every_unsupported_call_with_its_place():
    class Block(nn.Module):
        def forward(self, x):
            x = torch.fft.rfft(x).abs()
            if x.sum() > 0:
                x = torch.lgamma(x)
            return x

    module = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Block()), nn.Linear(3, 3))
    model = models.from_torch_module(
        module, lambda out, y: out.digamma().sum(), harness.spec_of((X, Y))
    )
    with pytest.raises(ModelError) as error:
        harness.build(model)
    first = Block.forward.__code__.co_firstlineno
    for line, name in enumerate(["torch.fft.rfft", "Tensor.__bool__", "torch.lgamma"], first + 1):
        (found,) = [text for text in str(error.value).splitlines() if name in text]
        assert found.endswith(f"in 1.0 (test_refusals.py:{line})")
    assert "Tensor.digamma, in the loss (test_refusals.py:" in str(error.value)
    assert "there may be more" not in str(error.value)


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


class Shift(Clip):
    backward = staticmethod(lambda ctx, gradient: gradient + 1)


REFUSED = [
    ("h * h.sum().item()", r"Tensor\.item \(Python needs a value"),
    ("h * float(self.linear.bias[0])", r"Tensor\.__float__"),
    ("h * int(self.count)", r"Tensor\.__int__"),
    ("h if torch.rand(()) < 0.5 else -h", r"Tensor\.__bool__"),
    ("h + torch.tensor(h.detach().numpy())", r"Tensor\.numpy"),
    ("h + torch.tensor(np.asarray(x)).sum()", r"Tensor\.__array__"),
    ("h + torch.tensor(h.tolist())", r"Tensor\.tolist"),
    ("h + torch.FloatTensor([x[0, 0]])", r"Tensor\.__float__"),
    ("[0 for _ in iter(lambda: bool(h.sum() > 0), False)]", r"Tensor\.__bool__"),
    ("h + h.nonzero().sum()", r"Tensor\.nonzero \(a shape would depend"),
    ("h + torch.where(h > 0)[0].sum()", r"torch\.where with one argument"),
    ("h + h[h > 0].sum()", "indexing by a boolean mask"),
    ("h[h > 0] = torch.ones(h.numel()); h", "indexing by a boolean mask"),
    ("h + h.unique().sum()", r"unique"),
    ("h + h[: h.argmax()].sum()", "a slice with a tensor as its bound"),
    ("h + torch.arange(h.argmax()).sum()", r"torch\.arange \(a shape would"),
    ("h + h.narrow(1, 0, h.argmax()).sum()", r"Tensor\.narrow \(a shape would"),
    ("h + F.one_hot(h.argmax(1)).sum()", "one_hot without num_classes"),
    ("torch.vmap(torch.sin)(h)", r"torch\.vmap or another transform"),
    ("torch.func.grad(torch.sum)(h)", r"transform of torch\.func"),
    ("h + h.new(h.argmax(), 3).sum()", r"Tensor\.new \(a shape would"),
    ("h.half()", r"Tensor\.half"),
    ("h.to(torch.uint8)", r"Tensor\.to to torch\.uint8"),
    ("h.view(torch.int32)", "as another dtype"),
    ("torch.autocast('cpu')(self.linear)(x)", "autocast"),
    ("h + torch.rand(3, generator=torch.Generator())", "with a generator"),
    ("h + torch.poisson(torch.ones(3))", r"torch\.poisson"),
    (
        "h.scatter(1, h.argsort(1), 2.0, reduce='add')",
        r"Tensor\.scatter with these arguments.*reduce",
    ),
    ("F.interpolate(h[None, None], 2, mode='bilinear', antialias=True)", "with antialias"),
    ("F.embedding(h.argmax(1), self.linear.weight, max_norm=1)", "embedding with max_norm"),
    ("F.fractional_max_pool2d(h[None], 1, (1, 1))", r"functional\.fractional_max_pool2d"),
    ("self.linear.weight.data.clamp_(0, 1); h", r"changing the trainable parameter linear\.weight"),
    ("self.linear.bias.data = h[0]; h", r"changing the trainable parameter linear\.bias"),
    ("self.extra = nn.Parameter(torch.ones(3)); h * self.extra", "making or replacing parameters"),
    ("self.count = torch.zeros(2); h", "giving a buffer another shape in forward.., in count"),
    ("self.count = h.sum(); h", "giving floats to a buffer of integers"),
    ("h[0].expand(2, 3).add_(1); h", "whose elements overlap"),
    ("h.register_hook(torch.neg); h", r"Tensor\.register_hook"),
    ("Clip.apply(h)", r"Clip, an autograd\.Function whose backward\(\) is not linear"),
    ("Shift.apply(h)", r"Shift, an autograd\.Function whose backward\(\) is not linear"),
    ("self.last = h + getattr(self, 'last', 0); self.last", "is no buffer"),
    ("self.constant += h.detach().sum(); h + self.constant", "is no buffer"),
    (
        "self.constant += 1; h * self.constant",
        r"differs from one call to the next, in Net\.constant",
    ),
    ("outside.add_(h.detach().sum()); h + outside", "is no buffer"),
    ("h + torch.ones(9)[: h.argmax()].sum()", "a slice with a tensor as its bound"),
    ("self.calls += 1; h * self.calls", r"differs from one call to the next, in Net\.calls"),
    ("h * np.random.beta(1, 1)", r"global generator of np\.random"),
    ("h * (random.random() < 2)", "global generator of random"),
    ("torch.manual_seed(5); h", "global generator of torch"),
    ("pack(h[..., None], h.argmax(1) + 1, True).data", "the data of a PackedSequence"),
    ("unpack(pack(h[..., None], h.argmax(1) + 1, True))[0]", "without total_length"),
]


@pytest.mark.parametrize(("code", "message"), REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(code, message):
    names = {"Clip": Clip, "Shift": Shift, "random": random, "outside": torch.zeros(())}
    names |= {"pack": pack_padded_sequence, "unpack": pad_packed_sequence}

    def forward(self, x):
        return tables.run(code, self=self, x=x, h=self.linear(x), **names)

    module = with_linear(
        forward, buffers={"count": torch.tensor(0)}, constant=torch.ones(()), calls=0
    )
    generator = torch.get_rng_state()
    with pytest.raises(ModelError, match=f"(?s)does not support.*{message}"):
        harness.build(models.from_torch_module(module, probe_loss, harness.spec_of((X, Y))))
    assert torch.equal(generator, torch.get_rng_state())


def test_a_python_counter_is_warned_of():
    def forward(self, x):
        self.steps += 1
        return self.linear(x) * (self.steps < 100)

    with pytest.warns(FedlaneWarning, match=r"Net\.steps changes with each call"):
        harness.train(with_linear(forward, steps=0), LOSS, [(X, Y)])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[0].register_full_backward_hook(print), "a backward hook, in 0"),
        (lambda m: m[0].bias.register_hook(torch.neg), r"gradient, in 0\.bias"),
        (lambda m: setattr(m[0], "kept", m[0].weight.T), r"a view of a parameter.*0\.kept"),
        (lambda m: setattr(m[1].weight, "data", m[0].weight.data), "two weights in one memory"),
        (lambda m: m.append(torch.jit.script(nn.Tanh())), "TorchScript"),
        (lambda m: setattr(m, "rows", (n for n in range(3))), "deepcopy failed.*generator"),
    ],
)
def test_what_no_trace_would_see_is_refused(change, message):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    change(module)
    with pytest.raises(ModelError, match=message):
        harness.train(module, LOSS, [(X, Y)])


def test_a_buffer_may_not_change_in_evaluation():
    module = with_linear(
        lambda self, x: self.linear(x) * self.n.add_(1), buffers={"n": torch.ones(())}
    )
    with pytest.raises(ModelError, match=r"changing a buffer in evaluation.*in n"):
        harness.evaluate(module, LOSS, [(X, Y)])
