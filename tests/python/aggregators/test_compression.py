"""Quantization, rotation and top-k."""

import numpy as np
import pytest

from aggregators.alone import bytes_sent, create, normal, once
from fedlane._src.learning.hooks import Hooks
from fedlane._src.learning.parts import Part
from fedlane.aggregators import (
    EncodedSumFactory,
    HadamardTransformFactory,
    MeanFactory,
    SecureSumFactory,
    SumFactory,
    UnweightedAggregationFactory,
    top_k_factory,
)
from fedlane.errors import DataError, FedlaneWarning, ModelError
from learning import papers, reference, small

quantized = EncodedSumFactory.quantize_above_threshold


@pytest.mark.parametrize("bits", [1, 3, 16])
def test_an_element_goes_to_one_of_its_two_levels(bits):
    x, few = normal(50, 20), normal(999)
    (result, whole, counts), measured = once(quantized(bits, 999), [(x, few, np.arange(1000))])
    levels = (np.stack([x, result]).astype(np.float64) - x.min()) / np.ptp(x) * (2**bits - 1)
    assert np.abs(levels[1] - levels[1].round()).max() < 0.01
    assert np.abs(levels[1] - levels[0]).max() < 1.01
    small.assert_same_bits((whole, counts, measured), (few, np.arange(1000, dtype="i4"), ()))
    assert bytes_sent(quantized(bits, 999), (x, few)) == 125 * bits + 8 + 4 * 999
    np.testing.assert_array_equal(once(quantized(bits, 0), [np.full(5, 0.5)])[0], 0.5)


def test_rounding_is_unbiased_and_independent_across_clients_arrays_and_rounds():
    x = np.float32([0, 1, *[0.3] * 20000])
    process = create(quantized(1, 0), (x, x))
    state, first, _ = process.next(process.initialize(), [(x, x)] * 10)
    draws = np.array([*first, *process.next(state, [(x, x)] * 10).result])[:, 2:]
    # Each is binomial.
    np.testing.assert_allclose(draws.mean(1), 3, atol=0.05)
    np.testing.assert_allclose(np.cov(draws), np.eye(4) * 10 * 0.3 * 0.7, atol=0.1)


def walsh(x):
    """Sylvester's orthogonal matrix times x."""
    if len(x) == 1:
        return x
    a, b = np.split(x, 2)
    return np.concatenate([walsh(a + b), walsh(a - b)]) / np.sqrt(2)


@pytest.mark.parametrize("size", [1, 5, 32, 500])
def test_the_clients_send_hadamards_matrix_times_shared_signs(size):
    sent = []

    class Spy(Hooks):
        def report(self, this_round, outcome):
            sent.append(outcome.result.outputs[f"clients/{this_round.path}/value/0"])
            return super().report(this_round, outcome)

    spy = UnweightedAggregationFactory._of(Part("hand_over").with_hooks(Spy()))
    x = normal(2, size)
    process = create(HadamardTransformFactory(spy), x[0])
    process.next(process.next(process.initialize(), x).state, x)
    back = np.array([[walsh(row.astype(np.float64)) for row in rows] for rows in sent])
    signs = np.sign(back[:, :1, :size] / x[0])
    np.testing.assert_allclose(back[..., :size], signs * x, atol=2e-6)
    np.testing.assert_allclose(back[..., size:], 0, atol=2e-6)
    assert back.shape[-1] == 2 ** np.ceil(np.log2(size))
    assert size < 32 or 0.2 < (signs[0] == signs[1]).mean() < 0.8


@pytest.mark.parametrize(("shape", "repeats"), [((), 1), ((0,), 1), ((7, 9), 3), ((1000, 1000), 1)])
def test_the_server_undoes_the_rotation(shape, repeats):
    x = normal(2, *shape)
    result, measured = once(HadamardTransformFactory(num_repeats=repeats), x)
    np.testing.assert_allclose(result, x.sum(0), atol=1e-5)
    assert measured == {"hd": ()}


def test_a_rotation_saves_a_spiky_array_from_quantization():
    x = normal(1, 4000)
    x[0, :2] = 100, -100
    rotated = HadamardTransformFactory(quantized(4, 0))
    plain, spread = (np.std(once(each, x)[0] - x) for each in (quantized(4, 0), rotated))
    assert spread < plain / 8
    assert bytes_sent(rotated, x) == 4096 // 2 + 8


def largest(x, k):
    return np.where(np.argsort(np.argsort(-np.abs(x), kind="stable")) < k, x, 0)


@pytest.mark.parametrize("feedback", [True, False])
def test_top_k_follows_stich_et_al(feedback):
    factory = top_k_factory(0.1, MeanFactory(), error_feedback=feedback)
    process = small.fed_avg(model_aggregator=factory)
    state, w = process.initialize(), papers.first_weights()
    memory = dict.fromkeys(papers.DATA, 0)
    for ids in papers.ROUNDS:
        state, _ = process.next(state, papers.cohort(ids))
        sent = []
        for client in ids:
            delta = w - papers.descend(w, papers.DATA[client], reference.Sgd(0.1)) + memory[client]
            sent.append(largest(delta, round(0.1 * len(w))))
            memory[client] = (delta - sent[-1]) * feedback
        w = w - papers.mean(sent, ids)
        papers.assert_close(papers.trainable(state), w)
    if feedback:
        residual = state.client_work["clients"]["b"]["aggregator"]["residual"]
        papers.assert_close(residual, memory["b"])


def test_error_feedback_delivers_everything_and_survives_a_bad_round():
    process = create(top_k_factory(1e-9, SumFactory()), np.zeros(3))
    state, result, _ = process.next(process.initialize(), {"a": [2, -2, 3]})
    results = [result]
    with pytest.warns(FedlaneWarning, match="not finite"):
        state = process.next(state, {"a": [np.nan, 0, 0]}).state
    for _ in range(3):
        state, result, _ = process.next(state, {"a": [0, 0, 0]})
        results.append(result)
    np.testing.assert_array_equal(results, [[0, 0, 3], [2, 0, 0], [0, -2, 0], [0, 0, 0]])
    with pytest.raises(DataError, match="must know who they are"):
        process.next(state, [[1, 2, 3]])


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0.008, 8 * 4 + 10), (0.5, 500 * 4 + 125), (1, 4000)]
)
def test_top_k_counts_values_and_positions_beside_the_weight(fraction, expected):
    assert bytes_sent(top_k_factory(fraction, MeanFactory()), np.zeros(1000)) == expected + 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: quantized(17), "quantization_bits must be between 1 and 16"),
        (lambda: HadamardTransformFactory(MeanFactory()), "must be an unweighted factory"),
        (lambda: HadamardTransformFactory().create(np.int32), "hadamard needs floats"),
        (lambda: top_k_factory(10, SumFactory()), "at most 1"),
        (lambda: top_k_factory(0.1, MeanFactory(SecureSumFactory(1.0))), "would save nothing"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(ModelError, match=message):
        mistake()


def test_tffs_encoder_fn_is_refused_by_name():
    with pytest.raises(TypeError, match="takes no encoder_fn"):
        EncodedSumFactory(lambda spec: None)
