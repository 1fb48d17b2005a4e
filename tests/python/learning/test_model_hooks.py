"""What the models of other frameworks build on: constraints, and one error for all they lack."""

import numpy as np
import pytest

import fedlane as fl
from fedlane._src.learning.unsupported import Unsupported
from fedlane.errors import ModelError
from fedlane.learning import losses, models
from learning import small


class Bounded(models.FunctionalModel):
    def _constrain(self, trainable):
        return [fl.ops.minimum(trainable[0], 0.25)]


def test_a_constraint_follows_each_step():
    model = Bounded(([np.zeros(1)], []), lambda w, x, _: x * w[0][0], losses.MeanSquaredError())
    # w <- w + (y - w) / 2 gives 0.5, cut to 0.25, and then 0.125. Without the cut, 0.25.
    client = small.dataset(np.ones((2, 1)), np.array([1.0, 0.0]), batch=1)
    weights, _ = small.train_once(model, [client], rate=0.25)
    assert weights.trainable[0] == 0.125


@pytest.mark.parametrize("fails", [False, True])
def test_one_error_lists_all_that_is_unsupported(fails):
    def predict(weights, x, training):
        with Unsupported() as unsupported:
            for layer in range(6):
                unsupported.add("fft", f"block {layer}")
            unsupported.add("svd", "head")
            return x @ x if fails else x

    with pytest.raises(ModelError, match=r"^The model uses") as raised:
        small.train_once(small.network(predict_on_batch_fn=predict), small.clients(4))
    message = str(raised.value)
    assert "- fft, in block 0; block 1; block 2; block 3; and 2 more\n  - svd, in head" in message
    assert ("there may be more" in message) == fails
