import functools
import io
import types
import weakref

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.state import GradientState, PartialState
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import stepsize as ss
from stepsize.torch.training import writes
from stepsize.torch.training.loop import Loop
from stepsize.torch.training.restoring import untouched
from stepsize.torch.training.session import training

ROWS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
BATCHES = list(ROWS.split(8))
TEACHER, CALLS = None, 0


@pytest.fixture(params=["copied", "watched"])
def size(request, monkeypatch):
    """Tensors that are too large to copy on suspicion take another path."""
    if request.param == "watched":
        monkeypatch.setattr(writes, "_CHEAPER_TO_COPY", 0)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def plain(model, batch):
    return model(batch).square().mean()


def sweep(loss, model=None, batches=BATCHES, optimizer=None, lengths=(10,)):
    model = model or network()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    return ss.torch.horizon_sweep(model, optimizer, loss, batches, BATCHES[:1], lengths=lengths).scores


def contents(module):
    return [(id(value), value.tolist(), value.grad) for value in module.state_dict(keep_vars=True).values()]


def distil(model, batch, teacher, seen):
    """The teacher first changes at the seventh call."""
    seen.append(None)
    if len(seen) % 7:
        return plain(model, batch)
    for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
        slow.data.mul_(0.5).add_(fast.detach())
    return (model(batch) - teacher(batch)).square().mean()


class Distiller:
    def __init__(self, teacher):
        self.parts = {"teachers": [teacher]}
        self.seen = []

    def __call__(self, model, batch):
        return distil(model, batch, self.parts["teachers"][0], self.seen)


class Slotted:
    __slots__ = ("center", "distiller")

    def __init__(self, teacher):
        self.distiller, self.center = Distiller(teacher), torch.zeros(4)

    def __call__(self, model, batch):
        self.center = self.center + 1
        return self.distiller(model, batch)


def from_global(model, batch, seen=[]):  # noqa: B006
    return distil(model, batch, TEACHER, seen)


FORMS = {
    "partial": lambda teacher: functools.partial(distil, teacher=teacher, seen=[]),
    "object": Distiller,
    "method": lambda teacher: Distiller(teacher).__call__,
    "slots": Slotted,
    "global": lambda teacher: globals().update(TEACHER=teacher) or (lambda model, batch: from_global(model, batch)),
    "decorated": lambda teacher: torch.enable_grad()(Distiller(teacher).__call__),
    "namespace": lambda teacher: (lambda kept: lambda *given: distil(*given, kept.teacher, kept.seen))(
        types.SimpleNamespace(teacher=teacher, seen=[])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_teacher_comes_back_however_the_loss_reaches_it(form, size):
    before = contents(teacher := network())
    sweep(FORMS[form](teacher))
    assert contents(teacher) == before


def test_a_teacher_that_a_hook_of_the_optimizer_moves_comes_back(size):
    before, model = contents(teacher := network()), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: teacher[0].weight.data.lerp_(model[0].weight.data, 0.1))
    sweep(plain, model, optimizer=optimizer)
    assert contents(teacher) == before


def test_a_write_that_was_not_seen_is_reported(monkeypatch):
    monkeypatch.setattr(writes, "_CHEAPER_TO_COPY", 0)
    tensor = torch.zeros(3)
    with pytest.warns(UserWarning, match="cannot be put back"), untouched([tensor]):
        tensor.add_(1)


WRITES = {
    "view": lambda t: t[1:].t().add_(1),
    "item": lambda t: t.__setitem__(0, 1),
    "out": lambda t: torch.add(t, 1, out=t),
    "foreach": lambda t: torch._foreach_add_([t], 1),
    "rebinding": lambda t: setattr(t, "data", t + 1),
    "resize": lambda t: t.resize_(9, 9).fill_(1),
    "batch norm": lambda t: nn.functional.batch_norm(ROWS, t[0], t[1], training=True),
}


@pytest.mark.parametrize("write", WRITES)
def test_any_kind_of_write_is_undone(write, size):
    tensor = torch.zeros(2, 4)
    sweep(lambda model, batch: (WRITES[write](tensor), plain(model, batch))[1])
    assert tensor.equal(torch.zeros(2, 4))


def test_what_no_reference_leads_to_is_caught_as_it_is_written():
    tensor, batches = torch.zeros(1), [batch.clone() for batch in BATCHES]
    hidden = weakref.ref(tensor)
    sweep(
        lambda model, batch: plain(model, batch.mul_(2) if model.training else batch) + hidden().add_(1), None, batches
    )
    assert tensor.item() == 0
    assert torch.cat(batches).equal(ROWS)


def test_assignments_flags_and_generators_come_back_and_a_log_stays(size):
    class Centring:
        def __init__(self):
            self.center, self.calls, self.head = None, 0, network()
            self.noise = torch.Generator().manual_seed(0)
            self.optimizer = torch.optim.Adam(self.head.parameters(), fused=True)

        def __call__(self, model, batch):
            nonlocal mean
            self.center, self.calls, self.last, mean = batch.mean(0), self.calls + 1, batch, mean + 1
            self.optimizer.step()
            log.append(self.calls)
            return plain(self.head.eval(), model(batch) + torch.randn(4, generator=self.noise))

    loss, log, mean = Centring(), [], torch.zeros(())
    plain(loss.head, ROWS).backward()
    before, weights, gradient = dict(vars(loss)), contents(loss.head), loss.head[0].weight.grad.clone()
    model = network()
    assert sweep(loss, model) == sweep(loss, model)
    assert (vars(loss), mean, loss.head.training, loss.optimizer.state) == (before, 0, True, {})
    assert contents(loss.head) == weights
    assert loss.head[0].weight.grad.equal(gradient)
    assert log == 2 * [*range(1, 12)]


def test_an_annealing_counter_comes_back_wherever_it_is_kept_and_a_progress_bar_goes_on():
    class Annealer:
        def __init__(self):
            self.calls, self.mean = 0, None

    annealer, state, table, cell, calls = Annealer(), types.SimpleNamespace(calls=0), {"calls": 0}, [0], 0
    bar = tqdm(file=io.StringIO())

    def loss(model, batch):
        global CALLS
        nonlocal calls
        annealer.calls, annealer.mean, calls, CALLS = annealer.calls + 1, 0.5, calls + 1, CALLS + 1
        state.calls, table["calls"], cell[0] = state.calls + 1, table["calls"] + 1, cell[0] + 1
        bar.update()
        return plain(model, batch)

    sweep(loss)
    assert (annealer.calls, annealer.mean, state.calls, table, cell) == (0, None, 0, {"calls": 0}, [0])
    assert (calls, CALLS, bar.n) == (0, 0, 11)


def test_a_branch_of_a_horizon_sweep_does_not_move_the_trunks_teacher(size):
    model, teacher = network(), network()

    def loss(model, batch):
        teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)
        return (model(batch) - teacher(batch)).square().mean()

    assert sweep(loss, model, lengths=[10, 20])[20] == sweep(loss, model, lengths=[20])[20]


def test_sparse_momentum_comes_back(size):
    model, tokens = nn.Embedding(9, 4, sparse=True), torch.arange(5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    plain(model, tokens).backward()
    optimizer.step()
    before = optimizer.state[model.weight]["momentum_buffer"].to_dense()
    sweep(lambda model, _: plain(model, tokens + 2), model, optimizer=optimizer)
    assert optimizer.state[model.weight]["momentum_buffer"].to_dense().equal(before)


@pytest.mark.parametrize("rows", [0, 2**19])
def test_only_what_changes_is_copied_and_a_plain_job_is_not_watched(rows):
    model = nn.Linear(4, 4)
    model.frozen = nn.Parameter(torch.zeros(rows, 4), requires_grad=False)
    loop = Loop(model, torch.optim.Adam(model.parameters()), lambda m, b: m(b).relu_().sum() + m.frozen.sum(), BATCHES)
    with training(loop, 0) as session:
        scheduler, batches = ss.torch.Scheduler(loop.optimizer, "constant(0.1)"), iter(BATCHES)
        for _ in range(3):
            session.update(batches, scheduler)
        watch = session._saved[0].writes
        assert sum(kept.nbytes for kept in watch._copies.values()) == model.weight.nbytes + model.bias.nbytes
        assert watch.is_needed() == bool(rows)


def test_a_compiled_model_runs_compiled_and_is_compiled_once(size):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *given: runs.append(None) or graph(*given)

    torch.compiler.reset()
    before = contents(model := network())
    compiled = torch.compile(model, backend=backend)
    for _ in range(2):
        sweep(plain, compiled)
    assert contents(model) == before
    plain(compiled, BATCHES[0]).backward()
    assert len(graphs) == 2  # For training and for scoring.
    assert len(runs) >= 20


class Counting(IterableDataset):
    def __init__(self):
        self.cursor = types.SimpleNamespace(row=0)

    def __iter__(self):
        while self.cursor.row < len(ROWS):
            self.cursor.row += 1
            yield ROWS[self.cursor.row - 1]
        self.cursor.row = 0

    def state_dict(self):
        return dict(vars(self.cursor))

    def load_state_dict(self, state):
        vars(self.cursor).update(state)


def stateful(moment):
    def new():
        torch.manual_seed(0)
        return StatefulDataLoader(ROWS, 8, shuffle=True)

    epoch = iter(first := new())
    next(epoch), next(epoch)
    if moment == "running":
        return first, epoch
    (resumed := new()).load_state_dict(first.state_dict())
    if moment == "saved again":
        resumed.state_dict()
    return resumed, resumed


def accelerated(**options):
    PartialState(cpu=True)
    torch.manual_seed(0)
    loader = prepare_data_loader(DataLoader(ROWS, 8, shuffle=True), use_seedable_sampler=True, **options)
    loader.set_epoch(3)
    return loader, loader


LOADERS = {
    **{moment: functools.partial(stateful, moment) for moment in ("resumed", "saved again", "running")},
    "accelerate": accelerated,
    "accelerate, stateful": functools.partial(accelerated, use_stateful_dataloader=True),
    "stream": lambda: 2 * [DataLoader(Counting(), 8)],
}


@pytest.mark.parametrize("kind", LOADERS)
def test_every_trial_starts_where_the_loader_stands_and_it_stays_there(kind):
    expected = [batch.tolist() for batch in LOADERS[kind]()[1]]
    (loader, rest), trials, active = LOADERS[kind](), [], GradientState().active_dataloader
    for _ in range(2):
        trials.append(seen := [])
        sweep(lambda model, batch, seen=seen: seen.append(batch.tolist()) or plain(model, batch), batches=loader)
    assert trials[0] == trials[1]
    assert trials[0][: len(expected)] == expected
    assert GradientState().active_dataloader is active
    assert [batch.tolist() for batch in rest] == expected


def test_a_measurement_leaves_a_teacher_alone_too(size):
    before = contents(teacher := network())
    ss.torch.sharpness(network(), Distiller(teacher), BATCHES, tolerance=1e9)
    assert contents(teacher) == before
