import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradvalve.masks.views import footprint, translate, view_of


@settings(max_examples=200)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_translated_mask_is_the_same_view_of_the_full_mask(shape, rng):
    def shuffled(tensor):
        return tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim))

    addresses = torch.arange(math.prod(shape))
    old = shuffled(addresses.view(shape))
    new = shuffled(addresses.view(-1, *rng.sample(shape, rng.randrange(len(shape)))))
    new = new.expand(2, *new.shape)
    used = torch.rand([rng.choice([1, size]) for size in old.shape]) < 0.5
    by_address = torch.empty(len(addresses), dtype=torch.bool).index_put_((old,), used.expand(old.shape))
    assert footprint(view_of(old)) == footprint(view_of(new))
    assert torch.equal(translate(used, view_of(old), view_of(new)).expand(new.shape), by_address[new])
