"""Every node test of ONNX passes, or does what data/conformance.txt says."""

import conformance
import pytest

SHARDS = 40  # ONNX takes seconds to make its cases, so that waits until a test needs them


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(shard):
    cases = conformance.cases()
    faults = []
    # Neighbours often generate the same code, which is then compiled once.
    for case in cases[len(cases) * shard // SHARDS : len(cases) * (shard + 1) // SHARDS]:
        try:
            conformance.check(case)
        except Exception as error:
            faults.append(f"{case.name}: {error!r:.500}")
    assert not faults, "\n".join(faults)


def test_few_cases_are_exceptions():
    names = {case.name for case in conformance.cases()}
    assert conformance.exceptions().keys() <= names
    assert len(names) - len(conformance.exceptions()) >= 1750


def test_the_page_of_operators_is_current():
    assert conformance.PAGE.read_text() == conformance.page(), "run python tests/conformance.py"
