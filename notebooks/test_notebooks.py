from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbconvert.preprocessors import ExecutePreprocessor

import hookbench_results as results

HERE = Path(__file__).parent
SAMPLE = str(HERE.parent / "harness/tests/fixtures/format-1.json")


@pytest.mark.parametrize(
    ("name", "own_result", "expected"),
    [
        ("linearization-cost", None, "ns per byte"),
        ("linearization-cost", SAMPLE, "too few for a fit"),
        ("choosing-a-hook", None, "Use "),
        ("choosing-a-hook", SAMPLE, "Use cls_bpf"),
        ("before-and-after", None, "True"),
        ("before-and-after", f"{SAMPLE}:{SAMPLE}", "False"),
    ],
)
def test_a_notebook_runs_and_plots(name, own_result, expected, monkeypatch):
    monkeypatch.setenv("HOOKBENCH_RESULT", own_result or "")
    notebook = nbformat.read(HERE / f"{name}.ipynb", as_version=4)
    ExecutePreprocessor(timeout=300).preprocess(notebook, {"metadata": {"path": HERE}})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    texts = [output.get("text") or output["data"]["text/plain"] for output in outputs]
    assert expected in "".join(texts)


def test_the_fit_recovers_a_known_line():
    fit = results.fit_by_size(pd.DataFrame({"size": [100, 500, 900], "value": [225, 325, 425]}))
    assert (fit.fixed, fit.per_byte) == pytest.approx((200, 0.25))


def test_a_difference_turns_round():
    figures = results.load(SAMPLE)
    one = results.difference(figures, "xdpgeneric", "cls_bpf", "entry", "p50").iloc[0]
    other = results.difference(figures, "cls_bpf", "xdpgeneric", "entry", "p50").iloc[0]
    assert one["low"] > 0
    assert (other["value"], other["high"]) == (-one["value"], -one["low"])


def test_a_bad_file_raises_hookbenchs_message():
    with pytest.raises(ValueError, match="not a hookbench result"):
        results.load(__file__)
