"""Each test fails when accelerate moves a name that fastfeed/upstream/accelerate.py uses."""

import pytest
import torch

pytest.importorskip("accelerate")

from accelerate import Accelerator

from fastfeed.upstream.accelerate import prepared_schedulers


def test_an_accelerator_keeps_the_schedulers_that_it_prepared():
    accelerator = Accelerator(cpu=True)
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)
    assert prepared_schedulers(accelerator) == []
    _, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert prepared_schedulers(accelerator) == [scheduler]
