import numpy as np
import pytest

import fedlane as fl
import manual
from fedlane._src.baselines import cifar100 as cifar100_task
from fedlane.errors import DataError, ModelError
from fedlane.simulation.baselines import ClientSpec, cifar100, emnist, shakespeare
from public_data.common import train

SPEC = ClientSpec(num_epochs=1, batch_size=5)
characters = emnist.create_character_recognition_task
autoencoder = emnist.create_autoencoder_task
prediction = shakespeare.create_character_prediction_task
images = cifar100.create_image_classification_task


def make(create, spec=SPEC, **options):
    return create(spec, use_synthetic_data=True, **options)


@pytest.mark.parametrize(
    ("create", "options", "parameters"),
    [
        (characters, {}, 1_206_590),
        (characters, {"only_digits": True}, 1_199_882),
        (characters, {"model_id": "cnn"}, 1_690_046),
        (characters, {"model_id": "cnn", "only_digits": True}, 1_663_370),
        (characters, {"model_id": "2nn"}, 209_662),
        (characters, {"model_id": "2nn", "only_digits": True}, 199_210),
        (autoencoder, {}, 2_837_314),
        (prediction, {}, 820_522),
        (images, {}, 11_227_812),
    ],
)
def test_parameter_counts(create, options, parameters):
    weights = make(create, **options).model_fn().initial_weights
    assert sum(weight.size for weight in weights.trainable) == parameters
    assert not weights.non_trainable


@pytest.mark.parametrize(
    ("snippet", "ids"),
    [
        (b"abc", [88, 64, 42, 21, 89]),
        (b"star wars", [88, 25, 5, 64, 46, 14, 26, 64, 46, 25, 89, 0]),
        (b"a\r~", [88, 64, 86, 87, 89]),
    ],
)
def test_tffs_character_ids(snippet, ids):
    """From TFF's char_prediction_preprocessing_test.py."""
    preprocess = make(prediction, sequence_length=len(ids) - 1).datasets.train_preprocess_fn
    ((x, y),) = preprocess(fl.data.Dataset.from_tensor_slices({"snippets": [snippet]}))
    assert (x.tolist(), y.tolist()) == ([ids[:-1]], [ids[1:]])


def test_a_spec_shuffles_repeats_takes_and_batches():
    def labels(*spec):
        data = make(characters, ClientSpec(*spec)).datasets
        return [y.tolist() for _, y in data.sample_train_clients(1)[0]]

    assert labels(2, 6, 13, 1) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 0, 1], [2]]
    epochs = labels(3, 10)
    assert [sorted(epoch) for epoch in epochs] == [list(range(10))] * 3
    assert len(set(map(tuple, epochs))) > 1
    # In Shakespeare it takes speeches, of which the first has 42 characters.
    data = make(prediction, ClientSpec(1, 3, 1, 1), sequence_length=10).datasets
    assert [len(x) for x, _ in data.train_preprocess_fn(data.train_data["synthetic_0"])] == [3, 1]


def test_task_datasets():
    data = make(autoencoder).datasets
    assert [spec.shape for spec in data.element_type_structure] == [(None, 784)] * 2
    ((x, y),) = data.get_centralized_test_data()
    assert x.shape == (40, 784) and np.array_equal(x, y) and np.median(x) == 0
    drawn = [dataset._client_id for dataset in data.sample_train_clients(3, random_seed=5)]
    assert drawn == list(np.random.RandomState(5).choice(data.train_data.client_ids, 3, False))
    assert len(data.sample_train_clients(9, replace=True)) == 9
    lines = []
    data.summary(lines.append)
    assert lines == [f"{name}: 4 clients, with preprocessing" for name in ("Train", "Test")]


@pytest.mark.parametrize(
    ("create", "options", "rate", "metrics"),
    [
        (characters, {}, 0.05, ["sparse_categorical_accuracy"]),
        (autoencoder, {}, 5.0, ["mean_squared_error", "mean_absolute_error"]),
        (prediction, {"sequence_length": 20}, 1.0, ["num_tokens", "accuracy"]),
    ],
)
def test_tasks_train(create, options, rate, metrics):
    task = make(create, **options)
    history, _ = train(task.model_fn, task.datasets.sample_train_clients(2, False, 0), rate, 6)
    assert list(history[0]) == [*metrics, "loss", "num_examples", "num_batches"]
    assert history[-1]["loss"] < 0.9 * history[0]["loss"]


def test_the_seed_sets_the_first_weights():
    model_fn = make(characters, model_id="2nn").model_fn
    first, again, other = (model_fn(*s).initial_weights.trainable[0] for s in ((), (0,), (1,)))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_distortion_crops_and_mirrors_each_image_on_its_own():
    image = np.random.default_rng(0).normal(size=(32, 32, 3)).astype(np.float32)
    crops = [image[i : i + 30, j : j + 29] for i in range(3) for j in range(4)]
    crops = np.array([(c - c.mean()) / c.std() for c in crops + [c[:, ::-1] for c in crops]])
    layer = fl.learning.models.FunctionalModel(
        ([np.zeros(1)], []),
        lambda weights, x, training: cifar100_task._distorted((30, 29), weights, x, training),
        fl.learning.losses.MeanSquaredError(),
    )

    def drawn(count, training):
        outputs = layer.predict_on_batch(layer.initial_weights, np.stack([image] * count), training)
        distances = [abs(crops - output).max((1, 2, 3)) for output in outputs]
        assert np.min(distances, 1).max() < 1e-4
        return set(np.argmin(distances, 1))

    assert drawn(600, training=True) == set(range(24))
    assert drawn(3, training=False) == {5}


def test_a_distorted_task_trains_and_evaluates():
    task = make(images, crop_height=8, crop_width=8, distort_train_images=True)
    (metrics,), _ = train(task.model_fn, task.datasets.sample_train_clients(1), 0.01, 1)
    assert metrics["loss"] == pytest.approx(np.log(100), abs=0.5)
    evaluation = fl.learning.algorithms.build_fed_eval(task.model_fn)
    output = evaluation.next(evaluation.initialize(), [task.datasets.get_centralized_test_data()])
    assert output.metrics["client_work"]["eval"]["current_round_metrics"]["num_examples"] == 20


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ClientSpec(0, 1), DataError, "num_epochs"),
        (lambda: ClientSpec(1, None), TypeError, "batch_size"),
        (lambda: ClientSpec(1, 1, max_elements=-1), DataError, "max_elements"),
        (lambda: characters(10), TypeError, "ClientSpec"),
        (lambda: characters(SPEC, model_id="mlp"), ModelError, "'cnn', '2nn'"),
        (lambda: images(SPEC, crop_width=33), DataError, "crop_width"),
        (lambda: prediction(SPEC, sequence_length=0), DataError, "sequence_length"),
        (lambda: make(autoencoder).datasets.sample_train_clients(5), DataError, "5 of 4"),
    ],
)
def test_bad_arguments_are_refused_before_any_download(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_example_in_the_manual_learns():
    names = manual.run("datasets")
    assert names["history"].to_dataframe()["test/sparse_categorical_accuracy"].iloc[-1] > 0.7
