import io
import subprocess
import sys
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

import stepsize as ss
from stepsize.torch import GrowingBatchSampler

GROWTH = ss.grow_batch(ss.step(0.1, every=12, gamma=0.5).over(48), 4, largest=16, optimizer="sgd")
SIZES = [4] * 12 + [8] * 6 + [16] * 6


def test_batches_grow_and_every_epoch_holds_each_sample_once():
    sampler = GrowingBatchSampler(range(12), GROWTH)
    batches = list(sampler)
    assert list(map(len, batches)) == SIZES
    assert len(sampler) == GROWTH.total
    epochs = torch.tensor(list(chain(*batches))).view(-1, 12).tolist()
    assert all(sorted(epoch) == list(range(12)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == len(epochs)
    assert batches != list(GrowingBatchSampler(12, GROWTH, seed=1))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_loader_goes_on_with_the_next_batch(workers):
    def batches(sampler):
        return (batch.tolist() for batch in DataLoader(range(50), batch_sampler=sampler, num_workers=workers))

    whole, seen, state = list(GrowingBatchSampler(50, GROWTH)), [], None
    for stop in (7, 15, 24):
        sampler = GrowingBatchSampler(50, GROWTH)
        if state:
            sampler.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
        assert len(sampler) == 24 - len(seen)
        seen += islice(batches(sampler), stop - len(seen))
        torch.save(sampler.state_dict(stop), state := io.BytesIO())
    assert seen == whole
    assert list(GrowingBatchSampler(50, GROWTH, start=15)) == whole[15:]


def test_a_resume_with_other_sizes_and_processes_misses_no_sample():
    state = GrowingBatchSampler(20, GROWTH, shuffle=False).state_dict(3)
    ranks = [GrowingBatchSampler(20, "constant(5.9).over(5)", shuffle=False, num_replicas=2, rank=r) for r in (0, 1)]
    for sampler in ranks:
        sampler.load_state_dict(state)
    assert list(map(list, ranks)) == [[[12, 14, 16], [18, 0, 2]], [[13, 15, 17], [19, 1, 3]]]


def train(folder, rank=None):
    if rank is not None:
        distributed.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(0)
    x, model = torch.randn(30, 3), nn.Linear(3, 2)
    wrapped = model if rank is None else nn.parallel.DistributedDataParallel(model)
    growth = ss.grow_batch(ss.restarts(0.1, period=20).over(40), 4, largest=16, optimizer="sgd", multiple_of=2)
    scheduler = ss.torch.Scheduler(optimizer := torch.optim.SGD(model.parameters()), growth)
    snapshots = ss.torch.Snapshots(wrapped, scheduler, folder)
    for t, batch in enumerate(DataLoader(x, batch_sampler=GrowingBatchSampler(x, growth))):
        optimizer.zero_grad()
        (wrapped(batch) - 1).square().mean().backward()
        optimizer.step()
        scheduler.step()
        snapshots.step()
        if rank == 0 and t == 3:  # One process may measure alone.
            assert ss.torch.sharpness(wrapped, lambda model, x: model(x).square().mean(), [x]).value > 0
    if rank is not None:
        distributed.barrier()
        distributed.destroy_process_group()


def test_ddp_trains_and_saves_the_model_of_a_single_process(tmp_path):
    (tmp_path / "two").mkdir()
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path / "two", rank]) for rank in "01"]
    try:
        train(tmp_path / "one")
        assert [process.wait(timeout=200) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    one, two = (
        [m.state_dict() for m in ss.torch.Ensemble(nn.Linear(3, 2), tmp_path / name)] for name in ("one", "two")
    )
    assert len(one) == 2
    torch.testing.assert_close(one, two)


def test_a_loop_over_epochs_is_pointed_out():
    sampler = GrowingBatchSampler(50, GROWTH)
    first = list(sampler)
    with pytest.warns(UserWarning, match="drop the loop over epochs"):
        assert list(sampler) == first


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GrowingBatchSampler([], GROWTH), r"len\(dataset\)=0"),
        (lambda: GrowingBatchSampler(9, ss.constant(4)), r"call \.over"),
        (lambda: GrowingBatchSampler(9, ss.cosine(0.1).over(9)), "schedule of the rate"),
        (lambda: GrowingBatchSampler(9, GROWTH, start=25), "from 0 to 24"),
        (lambda: GrowingBatchSampler(9, GROWTH, start=5).state_dict(2), "since the run began"),
        (lambda: GrowingBatchSampler(9, GROWTH, num_replicas=2), "needs rank="),
        (lambda: GrowingBatchSampler(9, GROWTH, num_replicas=2, rank=2), "from 0 to 1"),
        (lambda: GrowingBatchSampler(9, GROWTH, num_replicas=8, rank=0), "multiple_of=8"),
        (lambda: GrowingBatchSampler(9, GROWTH).load_state_dict({"format": 2}), "format 2"),
        (
            lambda: GrowingBatchSampler(9, GROWTH).load_state_dict(GrowingBatchSampler(8, GROWTH).state_dict(1)),
            "length=8",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


if __name__ == "__main__":
    train(Path(sys.argv[1]), rank=int(sys.argv[2]))
