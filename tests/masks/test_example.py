import pytest
import torch

from examples import missing_labels

pytestmark = pytest.mark.cpu_only


def test_missing_labels_train_to_the_weights_of_filtering_by_hand():
    data = missing_labels.make_data()
    stock, respected, filtered = (
        missing_labels.train(loss, *data, steps=50)[1]
        for loss in (missing_labels.stock, missing_labels.respected, missing_labels.filtered)
    )
    assert stock.isnan().all()
    torch.testing.assert_close(respected, filtered, rtol=0, atol=1e-12)
