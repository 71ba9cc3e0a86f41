"""The benchmark measures rightly, writes only its own tables, and reports what went wrong."""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fsconv import training
from fsconv.data.audio.synthetic import write_calls

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "bench"))

import gpu  # noqa: E402
import gpu_workers  # noqa: E402
import memory  # noqa: E402
import report  # noqa: E402
import run  # noqa: E402
import timing  # noqa: E402
from cpu_tables import TABLES  # noqa: E402
from gpu_cases import Case  # noqa: E402
from networks import SPECIES, preset_network  # noqa: E402
from peers import stock_layers  # noqa: E402
from random_layers import draw  # noqa: E402
from synthetic import write_fasta  # noqa: E402

PAGE = ROOT / "docs" / "performance.md"
TWINS = {
    "layers-contiguous",
    "inference-batch",
    "few-holes",
    "depthwise-training",
    "predict",
}  # other tables run the same code
START_COMMANDS = {"wide-memory", "train", "scan", "dna-predict"}
NEED_FILES = {"converted"}  # of other projects; tests/test_bench_public_models.py tries it without them


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "describe_machine", lambda: "this machine")  # which takes a second
    return Path(shutil.copy(PAGE, tmp_path))


def test_the_page_has_a_place_for_each_table_and_no_other():
    assert PAGE.read_text().count("<!-- table:") == len(TABLES)
    assert all(name in report.find_block(PAGE.read_text(), name)[0] for name in TABLES)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in START_COMMANDS else name
        for name in TABLES
        if name not in TWINS | NEED_FILES
    ],
)
def test_a_table_rewrites_itself_and_nothing_else(name, page):
    before = report.find_block(page.read_text(), name)
    assert run.main([name, "--smoke", "--page", str(page)]) == 0
    after = report.find_block(page.read_text(), name)
    assert after.string[: after.start()] == before.string[: before.start()]
    assert after.string[after.end() :] == before.string[before.end() :]
    assert f'`make bench ARGS="{name} --smoke"`, on this machine.' in after[0]
    assert after[0].count("\n|") >= 3
    assert (page.parent / "images" / "layers.png").exists() == (name == "layers")


@pytest.mark.parametrize("option", ["--smoke", "--only=gene"])
def test_a_partial_run_is_not_published(option):
    assert run.choose_page(run.make_parser().parse_args([option])) is None
    assert run.choose_page(run.make_parser().parse_args([])) == PAGE.resolve()


def test_a_lost_end_marker_does_not_cost_the_next_table():
    with pytest.raises(ValueError, match="needs the lines"):
        report.find_block("<!-- table: a -->\nprose\n<!-- table: b -->\n<!-- end -->\n", "a")


def test_calls_take_turns_and_a_long_one_runs_once(monkeypatch):
    clock, order = [0.0], []

    def call_of(seconds):
        def call():
            order.append(seconds)
            clock[0] += seconds

        return call

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    seconds = timing.time_in_turns({"a": call_of(1), "b": call_of(2), "slow": call_of(60)}, seconds=0)
    assert seconds == {"a": 1, "b": 2, "slow": 60}
    assert order[:3] == [1, 2, 60]
    assert [sorted(order[start : start + 2]) for start in range(3, len(order), 2)] == [[1, 2]] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_meter_sees_memory_that_was_freed_again():
    np.ones(200_000_000, np.uint8)  # an earlier, higher peak must not count
    assert memory.added_bytes(lambda: np.ones(80_000_000, np.uint8)) == pytest.approx(80e6, rel=0.1)


@pytest.mark.parametrize("number", range(12))
def test_peers_and_flops_agree_with_torch(number):
    workload, _, layout, _ = draw(seed=0, number=number)
    layer = workload.module(layout)
    x = workload.input(1, layout)
    convolve = getattr(F, f"conv{'_transpose' if workload.transposed else ''}{len(workload.size)}d")
    options = {"stride": workload.stride, "padding": workload.padding, "groups": workload.groups}
    expected = convolve(x, workload.shape.to_dense(layer.weight), layer.bias, **options)
    for peer in stock_layers(workload, layer, layout).values():
        torch.testing.assert_close(peer(x), expected, rtol=1e-4, atol=1e-4)
    products = convolve(torch.ones_like(x), workload.shape.to_dense(torch.ones_like(layer.weight)), **options)
    assert workload.flops(1, inside=True) == 2 * products.double().sum()


@pytest.mark.parametrize("preset", ["birdsong", "gene"])
def test_the_networks_are_those_that_the_presets_train(preset, tmp_path):
    if preset == "birdsong":
        data, filters = write_calls(tmp_path / "data", recordings=1), "3x3"
    else:
        data, filters = write_fasta(tmp_path / "data", 8), "9"
    model = training.train(data, preset, tmp_path / "model", filters, epochs=1, holdout=0, quiet=True)
    trained = model.nets[0]
    timed = preset_network(preset, model.shapes)
    assert str(timed.features) == str(trained.features)
    classes = f"out_features={len(model.classes)},"
    assert str(timed.head).replace(f"out_features={SPECIES},", classes) == str(trained.head)


def test_make_gpu_on_the_cpu(tmp_path, capsys, monkeypatch):
    tests = tmp_path / "test_some.py"
    tests.write_text("def test_right(): assert 1 < 2\ndef test_2_to_the_31_wrong(): assert 2 < 1\n")
    cases = [
        gpu.tiny_case("cpu"),
        Case("layer", "birdsong 8", "tf32", "channels-last", 1, "cpu", best_stock=True),
        Case("step", "gene", "tf32", "contiguous", 2, "cpu"),
        Case("layer", "no such", "tf32", "contiguous", 1, "cpu"),
    ]
    monkeypatch.setattr(gpu, "choose_cases", lambda options: cases)
    monkeypatch.setattr(gpu.os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    monkeypatch.setattr(gpu, "DEMO", [sys.executable, "-c", "print('held out: all'); print('the end')"])
    assert gpu.main(["--device=cpu", f"--out={tmp_path}", f"--tests={tests}"]) == 1

    output = capsys.readouterr().out
    summary = output.partition("===== Summary =====\n")[2]
    assert output.startswith("tests: FAILED (1 passed") and summary.startswith("tests: FAILED (1 passed")
    assert "test_2_to_the_31_wrong" in summary
    assert "timings: FAILED (3 cases ran, 1 did not)" in summary and "KeyError" in summary
    assert "demo: passed (the end)\n  held out: all" in summary
    assert "| birdsong 8 " in summary and "x best stock" in summary and "from a graph" in summary
    assert "birdsong 8 layer tf32 channels-last: forward: cpu " in output
    assert len(json.loads((tmp_path / "figures.json").read_text())) == 3


def test_make_gpu_says_what_did_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "DEMO", [sys.executable, "-c", "import time; time.sleep(60)"])
    late = gpu.run_demo(tmp_path, time.monotonic() + 0.3)
    assert not late.is_fine and late.text.startswith("OUT OF TIME")

    monkeypatch.setattr(gpu, "DEMO_READERS", ("no_such_reader",))
    assert "lacks its readers: pip install no_such_reader" in gpu.run_demo(tmp_path, 0).text
    assert gpu.run_tests(["no_such.py"], 1, tmp_path, 0) == (False, "FAILED (missing: no_such.py)")
    case = gpu.tiny_case("cpu")
    assert gpu_workers.measure_cases([case], 1, 0, 0) == ([], {case: "out of time"})
