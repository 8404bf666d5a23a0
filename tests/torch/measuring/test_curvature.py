import copy
import itertools
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import stepsize as ss


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def dense_top(model, batches, loss=cross_entropy):
    """The top eigenvalue of the whole float64 Hessian, with batch i under the dropout masks of seed i."""
    model = copy.deepcopy(model).double()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def gradient(value):
        pieces = torch.autograd.grad(value, parameters, create_graph=True, materialize_grads=True)
        return torch.cat([piece.flatten() for piece in pieces])

    total = 0
    for seed, (x, y) in enumerate(batches):
        torch.manual_seed(seed)
        with sdpa_kernel(SDPBackend.MATH):
            total = total + len(x) * loss(model, (x.double() if x.is_floating_point() else x, y))
    first = gradient(total / sum(len(x) for x, _ in batches))
    return torch.linalg.eigvalsh(torch.stack([gradient(entry).detach() for entry in first]))[-1].item()


class Words(nn.Module):
    """Tied, frozen and unused parameters around some layer."""

    def __init__(self, layer):
        super().__init__()
        self.embed, self.layer, self.out, self.unused = nn.Embedding(3, 4), layer, nn.Linear(4, 3), nn.Linear(1, 1)
        self.out.weight = self.embed.weight
        self.out.bias.requires_grad_(False)

    def forward(self, x):
        hidden = self.layer(self.embed(x))
        return self.out((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


def features(*shape):
    return lambda n: torch.randn(n, *shape)


def words(n):
    return torch.randint(3, (n, 4))


def small():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def batches_of(inputs=None, sizes=(16,)):
    return [((inputs or features(4))(n), torch.randint(3, (n,))) for n in sizes]


def convolutions():
    model = nn.Sequential(
        *(nn.Conv1d(1, 2, 2, padding=1), nn.Tanh()),
        *(nn.Conv1d(2, 4, 2, stride=2, groups=2, bias=False), nn.Tanh()),
        *(nn.Conv1d(4, 2, 2, dilation=2), nn.Tanh()),
        *(nn.Conv1d(2, 1, 3, padding="same", padding_mode="circular"), nn.Flatten()),
    )
    model[4].weight.requires_grad_(False)
    return model


MODELS = {
    "convolutions": (convolutions, features(1, 10)),
    "dense": (small, features(4)),
    "batch norm": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)),
        features(1, 3, 3),
    ),
    "dropout": (lambda: nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.GELU(), nn.Linear(6, 3)), features(4)),
    "attention": (lambda: Words(nn.TransformerEncoderLayer(4, 2, 2, 0.0, batch_first=True)), words),
    "recurrent": (lambda: Words(nn.LSTM(4, 4, batch_first=True, bias=False)), words),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("sizes", "training"), [((12,), False), ((12, 5), True)])
def test_it_is_the_top_of_the_dense_hessian(name, sizes, training):
    build, inputs = MODELS[name]
    model, batches = build().train(training), batches_of(inputs, sizes)
    exact, found = dense_top(model, batches), ss.torch.sharpness(model, cross_entropy, batches)
    assert found.value == pytest.approx(exact, rel=2e-3)
    assert abs(found.value - exact) <= 2 * found.error + 1e-5 * exact
    doubles = [(x.double() if x.is_floating_point() else x, y) for x, y in batches]
    assert ss.torch.sharpness(model.double(), cross_entropy, doubles, tolerance=1e-10).value == pytest.approx(
        exact, 1e-8
    )


def on_a_diagonal(curvatures, point, **options):
    model = nn.ParameterList([torch.as_tensor(point, dtype=torch.float32)])
    curvatures = torch.as_tensor(curvatures)
    return ss.torch.sharpness(model, lambda model, _: (curvatures * model[0] ** 2).sum() / 2, [None], **options)


@pytest.mark.parametrize(
    ("curvatures", "point", "expected"),
    [
        ([-100, 1, 2], [1, 1, 1], 2),
        ([-3, -2, -1], [1, 1, 1], -1),
        ([1, 2, 3], [0, 0, 0], 3),
        ([0, 0, 0], [1, 1, 1], 0),
        ([5], [-1], 5),
        ([1e-12, 2e-12], [1, 1], 2e-12),
    ],
    ids=["largest, not largest in size", "concave", "at a minimum", "flat", "one parameter", "tiny"],
)
def test_known_spectra(curvatures, point, expected):
    assert on_a_diagonal(curvatures, point).value == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.parametrize(("top", "gradient"), [(1.1, [0, 1, 0]), (2, [0, 1, 1])])
@pytest.mark.parametrize("seed", range(3))
def test_a_direction_that_the_gradient_misses_is_found(top, gradient, seed):
    curvatures, point = torch.zeros(2, 20_000)
    curvatures[:3], point[:3] = torch.tensor([top, 1, 0.7]), torch.tensor(gradient)
    assert on_a_diagonal(curvatures, point, seed=seed).value == pytest.approx(top, rel=2e-3)


def test_giving_up_is_reported():
    with pytest.warns(UserWarning, match="at least"):
        found = on_a_diagonal(torch.linspace(0, 1, 1000), torch.ones(1000), most_products=3)
    assert found.products == 3
    assert found.value < 1 < found.value + 2 * found.error


def test_a_linear_loss_has_no_curvature():
    assert ss.torch.sharpness(nn.Linear(2, 1), lambda model, x: model(x).sum(), [torch.ones(3, 2)]).value == 0


def test_complex_parameters():
    model = nn.ParameterList([torch.tensor([1 + 1j, 2j])])
    found = ss.torch.sharpness(model, lambda model, _: (model[0].real ** 2 + 3 * model[0].imag ** 2).sum(), [None])
    assert found.value == pytest.approx(6, rel=1e-3)


def test_half_precision_shows_in_the_error():
    model, [(x, y)] = small().bfloat16(), batches_of()
    found = ss.torch.sharpness(model, cross_entropy, [(x.bfloat16(), y)])
    assert found.value == pytest.approx(dense_top(model, [(x.bfloat16(), y)]), abs=3 * found.error)
    assert 1e-4 < found.error / found.value < 0.02


def test_sparse_embeddings_checkpointing_and_compiled_models():
    model, batches = Words(nn.Tanh()), batches_of(words)
    exact = pytest.approx(dense_top(model, batches), rel=2e-3)

    def checkpointed(model, batch):
        return checkpoint(cross_entropy, model, batch, use_reentrant=False)

    assert ss.torch.sharpness(model, checkpointed, batches).value == exact
    assert ss.torch.sharpness(torch.compile(model, backend="aot_eager"), cross_entropy, batches).value == exact
    model.embed.sparse = True
    with torch.no_grad():
        assert ss.torch.sharpness(model, cross_entropy, batches).value == exact
    assert model.embed.sparse


def test_any_source_and_type_of_batch():
    model, batches = small(), batches_of(sizes=(8, 8, 3))
    exact = pytest.approx(dense_top(model, batches), rel=2e-3)
    loader = DataLoader(TensorDataset(*map(torch.cat, zip(*batches, strict=True))), batch_size=7, shuffle=True)
    endless = ({"x": x, "y": y} for x, y in itertools.cycle(batches))
    assert ss.torch.sharpness(model, cross_entropy, loader).value == exact
    assert (
        ss.torch.sharpness(model, lambda m, b: cross_entropy(m, (b["x"], b.pop("y"))), endless, count=3).value == exact
    )
    assert ss.torch.sharpness(model, cross_entropy, itertools.cycle(batches)).batches == 16


def test_one_graph_is_alive_at_a_time():
    alive, most = weakref.WeakSet(), []

    class Marker:
        pass

    def loss(model, batch):
        most.append(len(alive))
        output = model(batch[0])
        output.grad_fn.metadata["marker"] = marker = Marker()
        alive.add(marker)
        return F.cross_entropy(output, batch[1])

    ss.torch.sharpness(small(), loss, batches_of(sizes=(4,) * 5))
    assert max(most) == 0
    most.clear()
    ss.torch.sharpness(small(), loss, batches_of())
    assert len(most) == 1


def test_training_goes_on_as_if_nothing_was_measured():
    def train(measure):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3))
        optimizer, data = torch.optim.Adam(model.parameters()), TensorDataset(*batches_of(sizes=(32,))[0])
        loader = DataLoader(data, batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(2))
        for t, batch in enumerate(itertools.chain(loader, loader)):
            optimizer.zero_grad()
            value = cross_entropy(model, batch)
            if measure and t == 2:  # Even between forward and backward.
                ss.torch.sharpness(model, cross_entropy, loader, optimizer)
            value.backward()
            if measure and t == 3:
                ss.torch.noise_scale(model, cross_entropy, loader)
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(measure=True), train(measure=False), rtol=0, atol=0)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize(
    ("loss", "batches", "message"),
    [
        (cross_entropy, [], "batches is empty"),
        (cross_entropy, {"x": 1}, "single batch"),
        (cross_entropy, (torch.ones(2, 4), torch.ones(2)), r"write \[\(x, y\)\]"),
        (lambda model, x: model(x), [torch.ones(2, 4)], r"shape \(2, 3\)"),
        (lambda model, x: model(x).sum().item(), [torch.ones(2, 4)], "returned float"),
        (lambda model, x: model(x).sum().detach(), [torch.ones(2, 4)], "does not depend"),
        (lambda model, x: small()(x).sum(), [torch.ones(2, 4)], "none of the parameters"),
        (lambda model, x: model(x).sum() * math.nan, [torch.ones(2, 4)], "before it diverges"),
        (lambda model, x: (0 * model(x)).sqrt().sum(), [torch.ones(2, 4)], "not finite"),
        (lambda model, x: Square.apply(model(x)).sum(), [torch.ones(2, 4)], "once_differentiable"),
        (lambda model, x: torch.cdist(model(x), x[:, 1:], p=3).sum(), [torch.ones(2, 4)], "needs second derivatives"),
    ],
)
def test_mistakes_are_named(loss, batches, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        ss.torch.sharpness(small(), loss, batches)
