"""The parts of the graphs that need no GPU."""

import functools
import warnings

import numpy as np
import pytest
import torch

from fastfeed import fuse
from fastfeed.models import backbone
from fastfeed.models.fusion import Call
from fastfeed.models.graphs import check, obstacles
from fastfeed.models.graphs.program import twin
from fastfeed.models.graphs.snapshot import Snapshot
from tests.support.graph_runs import llama

pytestmark = pytest.mark.model


@pytest.mark.parametrize(
    ("before", "after"), [(1.0, np.ones(2)), (1.0, torch.ones(2)), (range(2), range(3)), ({"a"}, {"a", "b"})]
)
def test_a_snapshot_notices_any_new_value_of_an_attribute(before, after):
    model = llama().model
    model.norm.setting = before
    snapshot = Snapshot(model)
    assert snapshot.matches(model)
    model.norm.setting = after
    assert not snapshot.matches(model)


def test_a_method_that_a_module_keeps_is_bound_to_its_twin():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.act = layer.forward
    copy = twin(layer, {id(layer.weight): torch.full((1, 1), 3.0)})
    assert copy.act(torch.ones(1)) == 3 != layer.act(torch.ones(1))


@pytest.mark.parametrize(("function", "is_known"), [(torch.clamp, True), (lambda x, min: x, False)])
def test_a_partial_counts_as_the_function_in_it(function, is_known):
    model = fuse(llama()).model
    model.norm.limit = functools.partial(function, min=0)
    assert (obstacles.in_model(model, Snapshot(model), torch.device("cpu")) is None) == is_known


def test_other_warnings_of_the_eager_run_reach_the_user(gpu):
    with pytest.warns(UserWarning, match="a layer's own"), check.refusing_syncs():
        warnings.warn("a layer's own", stacklevel=1)


def test_one_row_of_positions_for_many_rows_has_no_count_of_documents():
    call = Call("", takes_stand_in=True, boundary="jump")
    given = {"input_ids": torch.zeros(2, 4), "position_ids": torch.arange(4)[None]}
    assert backbone.counted_positions(llama().model, given, call) is None
