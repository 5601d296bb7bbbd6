"""One epoch in a sampler's order, and one of a dataset that cannot be stored, against the same DataLoader."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

from bench.epochs import SEQ_LEN, WORKERS, drain
from bench.machine import DEVICE, ON_GPU, sized
from fastfeed import FastFeed

BATCH, ROWS = 32, sized(8192, 64)


def weighted_sampler():
    dataset = TensorDataset(torch.randn(4 * ROWS, 64), torch.randint(10, (4 * ROWS,)))
    return dataset, {"batch_size": BATCH, "sampler": WeightedRandomSampler(torch.rand(4 * ROWS), 4 * ROWS)}


def weighted_tokens():
    rows = torch.randint(50_257, (ROWS, SEQ_LEN))
    sampler = WeightedRandomSampler(torch.rand(ROWS), ROWS)
    return TensorDataset(rows, rows.roll(-1, 1)), {"batch_size": BATCH // 2, "sampler": sampler}


class Buckets:
    """A sampler that is not torch's, and so is asked for one batch at a time."""

    def __len__(self):
        return ROWS // BATCH

    def __iter__(self):
        for batch in torch.randperm(ROWS).split(BATCH):
            yield batch.tolist()


def own_batch_sampler():
    return TensorDataset(torch.randn(ROWS, 64), torch.randint(10, (ROWS,))), {"batch_sampler": Buckets()}


class Cropped(Dataset):
    def __init__(self):
        self.images = torch.rand(ROWS, 3, 40, 40)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist()
        return self.images[index, :, top : top + 32, left : left + 32], index % 10


def random_crops():
    return Cropped(), {"batch_size": BATCH, "shuffle": True}


@pytest.fixture(scope="module", params=[weighted_sampler, weighted_tokens, own_batch_sampler, random_crops])
def job(request):
    return request.param.__name__.replace("_", " "), *request.param()


@pytest.fixture(params=sorted({0, WORKERS[-1]}))
def workers(request):
    return {"num_workers": request.param, "persistent_workers": request.param > 0, "pin_memory": ON_GPU}


def group_of(job, workers):
    return f"{job[0]}, {'with' if workers['num_workers'] else 'no'} workers"


def test_fastfeed(measure, job, workers):
    feed = FastFeed(job[1], **job[2], **workers)
    shape = f"batches of {BATCH}"
    measure(
        group_of(job, workers), "fastfeed", lambda: drain(feed), count=len(feed), unit="batch", rounds=5, shape=shape
    )


def test_dataloader(measure, job, workers):
    loader = DataLoader(job[1], **job[2], **workers)

    def epoch():
        drain([tensor.to(DEVICE, non_blocking=True) for tensor in batch] for batch in loader)

    measure(group_of(job, workers), "DataLoader", epoch, count=len(loader), unit="batch", rounds=5)
