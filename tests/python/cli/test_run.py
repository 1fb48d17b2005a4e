"""`fedlane run` and `fedlane compare` on tables."""

import re
import shlex
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedlane as fl
import manual
from cli.common import HEADER, PATIENTS, model_bytes, patients, read_csv, write_csv, write_patients
from fedlane._src.cli import options
from fedlane._src.tables.options import Options
from runtime.processes import PATIENCE, wait_until


def test_it_learns_and_says_what_it_inferred(fedlane):
    said = fedlane(f"{PATIENTS} --rounds 40 --out a").out
    for fact in "2 classes", "Model: linear", "96 in 3 clients", "24 in 3 clients", "Seed 0":
        assert fact in said
    run = fl.simulation.load_run("a")
    assert run.final["test/accuracy"] > 0.85
    assert f"test/accuracy {run.final['test/accuracy']:.4f}" in said


def test_it_gives_the_weights_of_the_same_run_in_python(fedlane):
    flags = "--client-optimizer 'adam(0.01)' --server-optimizer 'sgdm(0.5, momentum=0.9)'"
    flags += " --algorithm unweighted_fed_avg --clients-per-round 2 --batch-size 7 --epochs 2"
    fedlane(f"{PATIENTS} --rounds 3 --seed 5 --test-fraction 1/4 --out a {flags}")

    train, _ = fl.simulation.datasets.load_table(
        "patients.csv", client_column="site", label_column="outcome", test_fraction=0.25, seed=5
    )
    model = fl.learning.models.FunctionalModel(
        ([np.zeros((len(train.preprocessing.feature_names), 2)), np.zeros(2)], []),
        lambda weights, x, training: x @ weights[0][0] + weights[0][1],
        fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    optimizers = fl.learning.optimizers
    process = fl.learning.algorithms.build_unweighted_fed_avg(
        model, optimizers.build_adam(0.01), optimizers.build_sgdm(0.5, 0.9), seed=5
    )
    expected = fl.simulation.run(process, train, 3, sampler=2, batch_size=7, epochs=2).weights
    found = fl.simulation.load_run("a").weights.trainable
    np.testing.assert_array_equal(found["output_kernel"], expected.trainable[0])


def test_a_messy_file_gives_the_clean_one_s_model(fedlane):
    lines = ["Patients, 2024", "", " ; ".join(HEADER)]
    for row in patients():
        lines += ["; ".join(str(cell).replace(".", ",") for cell in row) + " ", ";;;;"]
    fedlane(f"{PATIENTS} --rounds 3 --out clean")
    for encoding in "cp1252", "utf-16", "utf-8-sig":
        Path("messy.csv").write_text("\r\n".join(lines), encoding)
        fedlane(f"{PATIENTS} --data messy.csv --rounds 3 --out {encoding}")
        assert model_bytes(encoding) == model_bytes("clean")


def test_a_killed_command_resumes_to_the_bits_of_an_unbroken_one(fedlane):
    line = f"{PATIENTS} --model 'mlp(8, dropout=0.2)' --clients-per-round 2"
    line += " --checkpoint-every 25 --evaluate-every 50 --no-save-plots"
    command = [sys.executable, "-m", "fedlane", *shlex.split(line), "--out", "killed"]
    # It cannot finish, however late the kill comes.
    with subprocess.Popen([*command, "--rounds", "1000000000"], stdout=subprocess.DEVNULL) as child:
        try:
            wait_until(Path("killed/model.safetensors").exists)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    saved = fl.simulation.load_run("killed")
    assert saved.stopped == "unfinished"
    assert Path("killed/settings.toml").exists()
    total = str(saved.rounds + 400)
    subprocess.run([*command, "--rounds", total], check=True, timeout=PATIENCE, capture_output=True)
    fedlane(f"{line} --rounds {total} --out whole")
    assert model_bytes("killed") == model_bytes("whole")
    killed, whole = map(fl.simulation.load_run, ("killed", "whole"))
    assert killed["train/loss"] == whole["train/loss"]


def test_ctrl_c_saves_and_says_so(fedlane):
    line = f"{PATIENTS} --rounds 1000000000 --quiet --out a"
    command = [sys.executable, "-m", "fedlane", *shlex.split(line)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            wait_until(Path("a/model.safetensors").exists)
            child.send_signal(signal.SIGINT)
            error = child.communicate(timeout=PATIENCE)[1]
        finally:
            child.kill()
    assert (child.returncode, error) == (130, "Interrupted. The same command resumes.\n")
    assert fl.simulation.load_run("a").rounds > 0


def test_more_rounds_go_on_and_other_settings_are_refused(fedlane):
    fedlane(f"{PATIENTS} --rounds 2 --out a")
    before = Path("a/settings.toml").read_text()
    error = fedlane(f"{PATIENTS} --rounds 4 --out a --batch-size 8 --seed 1", 1).err
    assert "  --seed: was 0, is now 1\n  --batch-size: was 32, is now 8\nUse" in error
    assert Path("a/settings.toml").read_text() == before
    fedlane(f"{PATIENTS} --rounds 4 --out a")
    fedlane(f"{PATIENTS} --rounds 4 --out b")
    assert model_bytes("a") == model_bytes("b")


def test_the_folder_s_settings_repeat_the_run_from_anywhere(fedlane, monkeypatch):
    flags = "--test-fraction 1/3 --model 'mlp(hidden=[4])' --drop-columns age --metrics AUC"
    fedlane(f"{PATIENTS} --rounds 3 --seed 2 --partition 'dirichlet(4, 1.0)' {flags} --out a")
    monkeypatch.chdir("a/checkpoints")
    fedlane("run --config ../settings.toml --out ../../b")
    fedlane("run --config ../settings.toml --out ..")
    assert model_bytes("..") == model_bytes("../../b")
    assert "test/auc" in fl.simulation.load_run("../../b").final


def test_flags_win_over_the_file(fedlane):
    Path("conf").mkdir()
    Path("conf/a.toml").write_text(
        'data = "../patients.csv"\nclient_column = 0\nlabel-column = "outcome"\nrounds = 9\n'
        "seeds = [1, 2]\nlearning-rate = 0.5\ntest-fraction = 0.5\nepochs = 2\n"
    )
    write_patients("test.csv", 31, seed=1)
    flags = "--rounds 2 --seed 3 --client-optimizer 'adam(0.1)' --test-data test.csv"
    fedlane(f"run --config conf/a.toml {flags} --out a")
    run = fl.simulation.load_run("a")
    assert (run.rounds, run.seed, run.settings["client_optimizer"]) == (2, 3, "adam(0.1)")
    assert (run.final["train/num_examples"], run.final["test/num_examples"]) == (240, 31)


def test_several_seeds_end_in_their_mean_and_compare(fedlane):
    said = fedlane(f"{PATIENTS} --rounds 3 --seeds 0-1 5 --out slow").out
    fedlane(f"{PATIENTS} --rounds 3 --seed 5 --out alone")
    assert model_bytes("slow/seed-5") == model_bytes("alone") != model_bytes("slow/seed-0")
    losses = [fl.simulation.load_run(f"slow/seed-{s}").final["test/loss"] for s in (0, 1, 5)]
    summary = f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
    assert summary in said
    assert summary in fedlane("run --config slow/settings.toml --out slow").out
    error = fedlane(f"{PATIENTS} --rounds 3 --seeds 7,8 --epochs 2 --out slow", 1).err
    assert "--epochs: was 1, is now 2" in error
    assert "holds several seeds" in fedlane(f"{PATIENTS} --out slow", 1).err
    assert "holds one run" in fedlane(f"{PATIENTS} --seeds 0-1 --out alone", 1).err
    assert "slow/seed-0" in fedlane("predict slow --data patients.csv", 2).err

    fedlane(f"{PATIENTS} --rounds 3 --learning-rate 0.5 --out fast")
    header, slow, fast = fedlane("compare slow fast --csv table.csv").out.splitlines()
    assert header.split()[:2] == ["client_optimizer", "runs"]
    assert slow.split()[:2] == ["sgdm(0.05)", "3"] and summary in slow
    assert fast.split()[:2] == ["sgdm(0.5)", "1"]
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")
    assert len(read_csv(Path("table.csv").read_text())) == 2


def test_seeds_are_pooled_though_their_features_differ(fedlane):
    rows = patients(30)
    rows[0][1] = ""  # A feature marks this gap only if it falls among the training rows.
    write_csv("patients.csv", [HEADER, *rows])
    fedlane(f"{PATIENTS} --rounds 1 --test-fraction 0.5 --seeds 0-3 --out a")
    runs = fl.simulation.compare("a").runs
    assert len({len(run.preprocessing.feature_names) for run in runs}) == 2
    assert len(fedlane("compare a --no-plot").out.splitlines()) == 2


def test_the_manual_s_commands_run(fedlane):
    Path("heart-disease").mkdir()
    for seed in range(2):
        rows = [[age, dose, int(dose > 5) * 2] for _, age, dose, *_ in patients(30, seed)]
        write_csv(f"heart-disease/processed.{seed}.data", rows)
    Path("manual.toml").write_text(manual.blocks("cli", "toml")[0])
    for command in [*manual.commands("cli"), "run --config manual.toml --out runs/d"]:
        shorter = {"run": " --rounds 2", "compare": " --no-plot"}.get(command.split()[0], "")
        fedlane(command + shorter)
    assert len(read_csv(Path("scores.csv").read_text())) == 120


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_a_regression_is_in_the_label_s_own_units(fedlane, model):
    rng = np.random.default_rng(0)
    size = rng.uniform(30, 200, 200)
    price = 50_000 + 3000 * size + rng.normal(0, 1000, 200)
    write_csv("homes.csv", [["size", "price"], *zip(size, price, strict=True)])
    flags = f"--label-column price --partition 'iid(2)' --model {model} --rounds 60"
    assert (
        "regression" in fedlane(f"run --data homes.csv --test-data homes.csv {flags} --out a").out
    )
    rows = read_csv(fedlane("predict a --data homes.csv").out)
    rmse = np.sqrt(np.mean((np.array([float(row["prediction"]) for row in rows]) - price) ** 2))
    assert rmse < 0.05 * price.std()
    assert fl.simulation.load_run("a").final["test/rmse"] == pytest.approx(rmse, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--round 3", 2, "did you mean '--rounds'"),
        ("--rounds 0", 2, "--rounds must be at least 1"),
        ("--rounds 2.5", 2, "--rounds must be a whole number"),
        ("--test-fraction 33", 2, "--test-fraction must be"),
        ("--seeds '1\n2'", 2, "must be one line"),
        ("--seeds 5", 2, "0-4 for five"),
        ("--seeds 0-99999999999", 2, "at most 1,000"),
        ("--seed 1 --seeds 1,2", 2, "not both"),
        ("--test-data patients.csv --test-fraction 0.5", 2, "not both"),
        ("--data fashion-mnist", 1, "did you mean 'fashion_mnist'"),
        ("--data 'synthetic(1, 1)'", 2, "--client-column cannot be used"),
        ("--test-data absent.csv", 1, "absent.csv"),
        ("--label-column outcom", 1, "--label-column is 'outcom'"),
        ("--decimal x", 1, "--decimal must be"),
        ("--algorithm fedavg", 2, "did you mean 'weighted_fed_avg'"),
        ("--algorithm 'weighted_fed_avg(seed=1)'", 2, "'seed' is given twice"),
        ("--client-optimizer adam", 2, r"--client-optimizer: adam.*adam\(learning_rate"),
        ("--client-optimizer 'adam(lr=1)'", 2, "no argument 'lr'"),
        ("--client-optimizer 'sgdm(-1)'", 1, "--client-optimizer: .* at least 0"),
        ("--model resnet", 2, "There are: linear, mlp, cnn, lstm"),
        ("--model lstm", 1, "--model: lstm needs sequences"),
        ("--model 'mlp(1000000000)'", 1, "the limit"),
        ("--model absent.py", 1, "Cannot read the model file absent.py"),
        ("--partition 'iid(1000)'", 1, "--partition: "),
        ("--clients-per-round 4", 1, "cannot sample 4 clients from 3"),
        ("--out .", 1, "not a run's folder"),
        ("--config absent.toml", 1, "absent.toml: No such file"),
        ("--config patients.csv", 2, "not TOML"),
        ("--config typo.toml", 2, r"unknown key 'batchsize' \(did you mean 'batch-size'"),
        ("--config type.toml", 2, "type.toml: header must be true or false"),
    ],
)
def test_an_error_is_one_line_that_names_the_flag(fedlane, flags, status, message):
    Path("typo.toml").write_text("batchsize = 3")
    Path("type.toml").write_text('header = "no"')
    error = fedlane(f"{PATIENTS} --quiet --out a {flags}", status).err
    assert re.fullmatch(f"error: .*{message}.*\n", error)
    assert not Path("a/model.safetensors").exists()


def test_every_option_of_a_table_has_a_flag():
    flags = {option.key for option in options.TABLE + options.FORMAT}
    assert flags == set(Options.__dataclass_fields__) - {"preprocessing"}
