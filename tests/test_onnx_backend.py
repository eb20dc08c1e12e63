import numpy as np
import pytest
from onnx import helper
from support import assert_close, graph_model, normal

from nncc import backend
from nncc.errors import NnccError


def test_a_prepared_model_follows_its_inputs_shapes():
    prepared = backend.prepare(graph_model("y = Relu(x)", {"x": ("a", "b")}), "CPU", rtol=1e-3)
    for x in (normal(2, 3), normal(2, 3, seed=1), normal(1, 7)):
        assert_close(prepared.run([x])[0], np.maximum(x, 0))
    assert_close(prepared.run({"x": x})["y"], np.maximum(x, 0))
    with pytest.raises(NnccError, match='"x" is missing'):
        prepared.run([])


def test_values_needed_at_build_time_are_bound_at_each_run():
    x, shape = normal(2, 6), np.array([3, 4])
    prepared = backend.prepare(graph_model("y = Reshape(x, shape)", {"x": x, "shape": shape}))
    assert_close(prepared.run([x, shape])[0], x.reshape(3, 4))
    assert_close(prepared.run([x, np.array([-1, 1])])[0], x.reshape(12, 1))


def test_one_node():
    a, b = normal(2, 3), normal(3)
    assert_close(backend.run_node(helper.make_node("Sub", ["a", "b"], ["y"]), [a, b])[0], a - b)
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
