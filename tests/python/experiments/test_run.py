"""`fl.simulation.run` without a folder."""

import math
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import fedlane as fl
from experiments import study
from fedlane.errors import DataError, FedlaneWarning, ModelError, StorageError
from fedlane.simulation import EarlyStopping
from learning.small import assert_same_bits


def reference_metrics(weights, x, y):
    w, b = weights.trainable
    logits = x.astype(np.float64) @ w + b
    loss = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]
    return (logits.argmax(axis=1) == y).mean(), loss.mean()


def test_it_is_the_loop_that_a_user_would_write():
    process, data = study.process(seed=5), study.population()
    sample = fl.simulation.build_uniform_sampling_fn(data.client_ids, random_seed=5)
    state, losses = process.initialize(), []
    for number in range(1, 5):
        cohort = {i: data[i].shuffle(100).repeat(2).batch(3) for i in sample(number, 3)}
        state, metrics = process.next(state, cohort)
        losses.append(metrics["client_work"]["train"]["loss"])

    history = study.run(4, training=process, epochs=2, test_data=None)
    assert_same_bits(history.state, state)
    assert_same_bits(history.weights, process.get_model_weights(state))
    assert history["train/loss"] == losses
    assert (history["round"], history.seed, history.stopped) == ([1, 2, 3, 4], 5, None)


@pytest.mark.parametrize("kind", ["rows", "dataset", "batches", "clients"])
def test_evaluation_is_that_of_the_pooled_rows(kind):
    x, y = study.rows(2500)
    dataset = fl.data.Dataset.from_tensor_slices((x, y))
    many = {i: (x[2 * i : 2 * i + 2], y[2 * i : 2 * i + 2]) for i in range(1251)}
    data = {"rows": (x, y), "dataset": dataset, "batches": dataset.batch(77), "clients": many}
    history = study.run(5, test_data=data[kind], evaluate_every=2)
    assert [row["round"] for row in history.metrics if "test/loss" in row] == [0, 2, 4, 5]
    final = history.final
    assert final["test/num_examples"] == 2500
    expected = reference_metrics(history.weights, x, y)
    assert (final["test/accuracy"], final["test/loss"]) == pytest.approx(expected, rel=1e-5)


def test_one_argument_gives_each_clients_scores_and_weights_by_id():
    history = study.run(1, sampler=None, per_client="weights")
    assert set(history.client_metrics) == set(history.client_weights) == set(study.IDS)
    data, test = study.population(), study.population(1)
    for name in study.IDS:
        # With the default server optimizer, a lone client's weights become the model's.
        alone = fl.learning.algorithms.build_weighted_fed_avg(
            study.model(), fl.learning.optimizers.build_sgdm(0.1), seed=0
        )
        state, metrics = alone.next(alone.initialize(), {name: data[name].shuffle(99).batch(3)})
        found = history.client_metrics[name]
        assert found["train/loss"] == metrics["client_work"]["train"]["loss"]
        for ours, theirs in zip(history.client_weights[name][0], state[0][0], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-7)
        expected = reference_metrics(history.weights, *next(iter(test[name].batch(99))))
        assert (found["test/accuracy"], found["test/loss"]) == pytest.approx(expected, rel=1e-5)
    table = history.to_dataframe(per_client=True)
    assert list(table["client_id"]) == [*study.IDS, *study.IDS]
    with pytest.raises(DataError, match="per_client"):
        _ = study.run(1).client_metrics


def test_a_client_id_stays_text_in_tables_plots_and_file_names(tmp_path):
    history = study.run(2, sampler=None, per_client="weights", out=tmp_path / "deep/run")
    written = {row["client_id"] for row in study.read_csv(history.folder / "clients.csv")}
    assert written == {"007", "7", "'=1+1", "../x", "$a^$", "_b"}
    assert {str(path.relative_to(history.folder)) for path in study.files(tmp_path)} == {
        *(".fedlane-lock", "run.json", "metrics.csv", "clients.csv", "model.safetensors"),
        *("checkpoints/round_1.safetensors", "checkpoints/round_2.safetensors"),
    }
    loaded = fl.simulation.load_run(history.folder)
    assert loaded.client_metrics == history.client_metrics
    assert_same_bits(loaded.client_weights, history.client_weights)
    # As maths, "$a^$" could not be drawn at all.
    labels = study.texts(loaded.plot_clients(path=tmp_path / "clients.png"))
    assert {"=1+1", "../x", "007", r"\$a^\$"} <= set(labels)


def test_whatever_a_process_reports_is_a_column_that_can_be_plotted(tmp_path):
    process = study.process()
    plain_next = process.next

    def richer_next(state, cohort, per_client):
        state, metrics = plain_next(state, cohort)
        number = state.distributor["round_number"]
        metrics["aggregator"] = OrderedDict(inner=OrderedDict(norms=[np.float32(0.5), 2], none=()))
        metrics |= {"time": 1.5 * number, "round": -1, "matrix": np.eye(2, dtype=int), "=x": "=y"}
        return state, metrics | ({"privacy": {"ε": number / 4}} if number % 2 == 0 else {})

    process.next = richer_next
    sampler = lambda number: [] if number == 3 else ["7"]  # noqa: E731
    history = study.run(4, training=process, sampler=sampler, out=tmp_path / "run")
    assert history["privacy/ε"] == [0.5, 1.0]
    assert (history["round"], history["process/round"]) == ([0, 1, 2, 3, 4], [-1] * 4)
    assert history["num_clients"] == [1, 1, 0, 1]
    assert "train/loss" not in history.metrics[3]
    assert fl.simulation.load_run(tmp_path / "run").metrics == history.metrics
    last = study.read_csv(tmp_path / "run/metrics.csv")[-1]
    assert (last["aggregator/inner/norms/0"], last["matrix"]) == ("0.5", "[[1, 0], [0, 1]]")
    assert last["'=x"] == "'=y"
    assert list(history.to_dataframe().columns) == history.columns

    (line,) = history.plot("privacy/ε", x="time").axes[0].lines
    assert line.get_xydata().tolist() == [[3.0, 0.5], [6.0, 1.0]]
    with pytest.raises(DataError, match="arrays or text"):
        history.plot("matrix")
    with pytest.raises(DataError, match=r"no column 'accuracy'.*test/accuracy"):
        history.plot("accuracy")


def test_a_round_without_a_finite_client_has_no_loss_of_zero():
    x, y = study.rows(6)
    with pytest.warns(FedlaneWarning, match="not finite"):
        history = study.run(1, train_data={"a": (x * np.nan, y)}, sampler=None)
    assert math.isnan(history.final["train/loss"])


def scripted(values):
    return lambda report: report.metrics.update(score=values[report.round])


def test_early_stopping_counts_values_that_are_no_better_and_restores_the_best():
    scores = [1, 3, 2, 3.5, 3.55, math.nan, 3.5, 9]
    stopping = EarlyStopping("score", patience=3, min_delta=0.1, mode="max")
    history = study.run(7, early_stopping=stopping, callbacks=[scripted(scores)])
    assert (history.rounds, history.best_round, history.stopped) == (6, 3, "early_stopping")
    assert_same_bits(history.weights, study.run(6).weights)

    stopping = EarlyStopping(
        "score", patience=3, min_delta=0.1, mode="max", restore_best_weights=True
    )
    restored = study.run(7, early_stopping=stopping, callbacks=[scripted(scores)])
    assert_same_bits(restored.weights, study.run(3).weights)
    assert_same_bits(restored.state, history.state)
    assert restored.final["test/loss"] == history.metrics[3]["test/loss"]


def test_early_stopping_on_a_metric_that_is_not_there_is_named():
    with pytest.raises(ModelError, match=r"'test/acc', but the metrics are .*test/accuracy"):
        study.run(early_stopping=EarlyStopping("test/acc"))
    with pytest.raises(ModelError, match="needs test_data"):
        study.run(early_stopping=2, test_data=None)
    with pytest.warns(FedlaneWarning, match="'val_loss', which no round had"):
        study.run(1, early_stopping=EarlyStopping("val_loss"))
    with pytest.raises(ModelError, match="lower or a higher"):
        EarlyStopping("score")


def test_callbacks_see_each_round_and_can_change_the_state_or_stop():
    process, seen, memory = study.process(), [], fl.program.MemoryReleaseManager()

    def callback(report):
        seen.append((report.round, len(report.client_ids), report.weights))
        report.state = process.set_hparams(report.state, {"finalizer": {"learning_rate": 0}})
        if report.round == 2:
            report.stop()

    history = study.run(training=process, callbacks=[callback], metrics_managers=[memory])
    assert [entry[:2] for entry in seen] == [(0, 0), (1, 3), (2, 3)]
    assert history.stopped == "callback"
    assert_same_bits(history.weights, seen[0][2])
    assert list(memory.values().values()) == history.metrics


def test_ctrl_c_loses_nothing():
    with pytest.raises(KeyboardInterrupt):
        study.run(callbacks=[study.interrupt_at(4)])
    partial = fl.simulation.unfinished_run()
    assert (partial.rounds, partial.stopped) == (3, "unfinished")
    whole, resumed = study.run(), study.run(resume=partial)
    assert_same_bits(resumed.state, whole.state)
    assert study.untimed(resumed.metrics) == study.untimed(whole.metrics)
    assert partial["round"] == [0, 1, 2, 3]
    with pytest.raises(StorageError, match="batch_size: was 3, is now 4"):
        study.run(resume=partial, batch_size=4)


def test_a_seed_is_drawn_and_recorded_and_repeats_the_run():
    first, second = (study.run(2, training=study.process(seed=None)) for _ in range(2))
    assert first.seed != second.seed
    assert_same_bits(
        study.run(2, training=study.process(seed=None), seed=first.seed).state, first.state
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "not batched. Pass batch_size"),
        ({"train_data": study.rows(5)}, "partitioners"),
        ({"training": study.model()}, "must be a training process"),
        ({"rounds": -1}, "rounds must be"),
        ({"sampler": 7}, "cannot sample 7 clients from 6"),
        ({"settings": {"f": print}}, "settings must be numbers"),
        ({"checkpoint_every": 2}, "needs out"),
        ({"callbacks": ["print"]}, "callbacks must be functions"),
        ({"per_client": "metrics"}, "per_client must be"),
        ({"test_data": study.rows(5), "test_sampler": 1}, "only rows"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(fl.errors.FedlaneError, match=message):
        study.run(**options)


def test_batched_clients_go_as_they_are():
    batched = [dataset.batch(4) for dataset in study.population().values()]
    with pytest.warns(FedlaneWarning, match="batched already"):
        history = study.run(1, train_data=batched, sampler=None)
    assert history["train/num_batches"] == [sum(map(len, batched))]


def test_it_shows_progress_and_needs_neither_pandas_nor_matplotlib(tmp_path):
    code = f"""
import sys
sys.modules.update(pandas=None, matplotlib=None)
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from experiments import study
history = study.run(out={str(tmp_path)!r}, progress=True, save_plots=True)
print(study.fl.simulation.compare(history))
history.plot()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "test/accuracy" in done.stdout, done.stderr
    assert "6/6" in done.stderr
    assert "train/loss=" in done.stderr
    assert "pip install 'fedlane[plot]'" in done.stderr
