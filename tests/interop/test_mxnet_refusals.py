"""Files that cannot be imported, on purpose and by damage at random: a clear error, and nothing written."""

import json
import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest
from mxnet_files import PARAMS, SAVED, SYMBOL, array_bytes, expected, params_bytes, write_model
from trained_runs import run_command

from trainctl.core.errors import UsageError
from trainctl.interop.mxnet import symbol
from trainctl.interop.mxnet.operators import RULES
from trainctl.interop.mxnet.params import read_params
from trainctl.interop.mxnet.run import read_model

CASES = int(os.environ.get("TRAINCTL_FUZZ_CASES", 40))
WEIGHT = np.ones((2, 3), np.float32)
DENSE = [("FullyConnected", "fc", ["data", "w", "b"], {"num_hidden": 2})]
ARRAYS = {"arg:w": WEIGHT, "arg:b": WEIGHT[:, 0]}
GRU = {"mode": "gru", "state_size": 1, "num_layers": 1}


def refusal(shape="3", files=(SYMBOL, PARAMS)):
    result = run_command("import", *files, "--input-shape", shape, "--out", "run", status=2)
    assert not Path("run").exists()
    return result.stderr


def test_unknown_operators_are_all_listed_at_once():
    names = ["LRN", "relu", "Deconvolution", "LRN", "Custom"]
    write_model([(op, f"n{at}", [f"n{at - 1}" if at else "data"], {}) for at, op in enumerate(names)])
    assert refusal().splitlines()[:4] == [
        f"Error: {SYMBOL} has 3 operators that cannot be imported:",
        "  'LRN': 2 nodes, from 'n0' on",
        "  'Deconvolution': 1 node, from 'n2' on",
        "  'Custom': 1 node, from 'n4' on",
    ]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "shape", "message"),
    [
        ("LeakyReLU", "", {"act_type": "elu"}, "3", "(LeakyReLU) has act_type='elu', which cannot be imported"),
        ("Dropout", "", {"mode": "always"}, "3", "mode='always'"),
        ("relu", "", {"alpha": 2}, "3", "does not know: 'alpha'"),
        ("softmax", "", {"axis": 0}, "3", "axis 0 of (N, 3), the batch axis"),
        ("mean", "", {}, "3", "the batch axis"),
        ("Reshape", "", {"shape": (-1, 2)}, "3", "cannot reshape (N, 3) to (-1, 2)"),
        ("Reshape", "", {"shape": (-1, 0), "reverse": 1}, "3", "no layer between"),
        ("Cast", "", {"dtype": "int32"}, "3", "dtype='int32'"),
        ("Convolution", "w b", {"kernel": (1, 1), "layout": "NHWC"}, "3,4,4", "layout='NHWC'"),
        ("Convolution", "w b", {"kernel": (1, 1, 1)}, "3,4,4", "a kernel with 3 axes"),
        ("Convolution", "w b", {"kernel": (1, 1)}, "48", "takes (N, C, H, W), but gets (N, 48)"),
        ("Convolution", "w b", {"kernel": "__import__('os').mkdir('run')"}, "3", "should be a list of whole numbers"),
        ("Pooling", "", {"kernel": (5, 5)}, "3,4,4", "window of 5 × 5, too large"),
        ("Pooling", "", {"kernel": (1, 1), "stride": (3, 3), "pooling_convention": "full"}, "1,5,5", "lies outside"),
        ("UpSampling", "", {"scale": 10**6}, "1,5,5", "at most 2,147,483,647 values"),
        (
            "FullyConnected",
            "w b",
            {"num_hidden": 2},
            "4",
            "needs 'w' to be (2, 4), but in model-0000.params it is (2, 3)",
        ),
        ("FullyConnected", "w b", {"num_hidden": 2 * 10**9}, "3", "needs 'w' to be (2000000000, 3)"),
        ("FullyConnected", "v c", {"num_hidden": 2}, "3", "missing arrays that model-symbol.json needs: 'v', 'c'"),
        ("Embedding", "w", {"input_dim": 2, "output_dim": 3}, "4,3", "reads ids. Give their number"),
        ("broadcast_add", "w", {}, "2,3", "combines (N, 2, 3) with 'w'"),
        ("_div_scalar", "", {"scalar": 0}, "3", "divides by zero"),
        ("RNN", "b b", GRU, "4,3", "a state other than zeros"),
        ("RNN", "b state", GRU, "4,3", "needs 18 parameters, but 'b' has the shape (2,)"),
        ("RNN", "b state", GRU | {"projection_size": 1}, "4,3", "projection_size='1'"),
        ("RNN", "b state", GRU | {"lstm_state_clip_max": 0}, "4,3", "lstm_state_clip_max='0'"),
        ("relu", "", {}, "1,3,224,224", "without the batch"),
        ("relu", "", {}, "99999,99999", "at most 2,147,483,647 values"),
        ("relu", "", {}, "three", "as in 3,224,224"),
    ],
)
def test_what_would_be_another_function_is_refused(op, inputs, attributes, shape, message):
    write_model([(op, "node", ["data", *inputs.split()], attributes)], ARRAYS)
    assert message in refusal(shape)


def test_a_reshape_in_place_of_a_transpose_is_refused():
    swap = ("SwapAxis", "swap", ["data"], {"dim1": 0, "dim2": 1})
    write_model([swap, ("Reshape", "back", ["swap"], {"shape": (-1, 4, 3)})])
    assert "reshapes (4, N, 3) to (N, 4, 3), which mixes the examples" in refusal("4,3")


ROWS = struct.pack("<Ii i2q i2q 3i i iq", 0xF993FAC9, 1, 2, 1, 3, 2, 2**40, 3, 1, 0, 0, 6, 1, 1) + bytes(12 + 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x80\x04cos\nmkdir\n(S'run'\ntR.", "is not an MXNet parameter file"),
        (struct.pack("<3Q", 0x112, 0, 2**60), "the limit is 100,000"),
        (params_bytes({"w": array_bytes(WEIGHT, shape=(2**20, 2**20))}), "array 1 of 1 reaches past its end"),
        (params_bytes({"w": array_bytes(WEIGHT, shape=(2**62, 4))}), "has the shape (4611686018427387904, 4)"),
        (params_bytes({"w": array_bytes(WEIGHT, shape=(-2, -3))}), "has the shape (-2, -3)"),
        (params_bytes({"w": b"\xff\xff\xff\x7f"}), "2,147,483,647 axes"),
        (params_bytes({"w": ROWS}), "of shape (1099511627776, 3), would take about"),
        (params_bytes(ARRAYS) + b"more", "followed by 4 more bytes"),
        (params_bytes(ARRAYS | {"aux:w": WEIGHT * 2}), "gives 'w' to two different arrays"),
        (params_bytes({"0.weight": WEIGHT, "0.bias": WEIGHT}), "those of Gluon's `save_parameters`"),
        (params_bytes(ARRAYS | {"arg:w": WEIGHT * np.nan}), "fc.weight contain NaN"),
        (params_bytes(ARRAYS | {"arg:w": WEIGHT.astype(float) * 1e300}), "fc.weight contain NaN or infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_parameter_files(content, message):
    write_model(DENSE)
    Path(PARAMS).write_bytes(content)
    assert message in refusal()


def test_a_parameter_file_cut_anywhere_is_refused():
    content = (SAVED / "sparse_table" / PARAMS).read_bytes()
    for size in range(8, len(content)):
        Path(f"{size}.params").write_bytes(content[:size])
        with pytest.raises(UsageError, match="truncated"):
            read_params(f"{size}.params")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"nodes": [{"op": "null", "na', "is not an MXNet symbol file, or is damaged: Input data was truncated"),
        ('{"class_name": "Sequential"}', "missing required field `nodes`"),
        ('{"attrs": ' + "[" * 100_000, "is not an MXNet symbol file"),
        ('{"nodes": [{"op": "relu", "name": "a", "inputs": [[0, 0]]}], "heads": [[0, 0]]}', "does not come before"),
        ('{"nodes": [], "heads": [[0, 0]]}', "`heads` names a node that it does not have"),
    ],
    ids=range(5),
)
def test_bad_symbol_files(text, message):
    write_model(DENSE, ARRAYS)
    Path(SYMBOL).write_text(text)
    assert message in refusal()


def test_files_that_are_swapped_absent_or_too_large():
    write_model(DENSE, ARRAYS)
    assert "Name the symbol file first" in refusal(files=(PARAMS, SYMBOL))
    assert f"Did you mean '{PARAMS}'?" in refusal(files=(SYMBOL, "model-0001.params"))
    os.truncate(SYMBOL, symbol.MOST_BYTES + 1)
    assert "larger than 8 MiB" in refusal()


def test_parameters_that_double_at_each_node_are_refused():
    doubling = [("Concat", f"b{'+' * (at + 1)}", [f"b{'+' * at}"] * 2, {"dim": 0}) for at in range(60)]
    write_model([*doubling, ("RNN", "rnn", ["data", doubling[-1][1], "state"], GRU)], ARRAYS)
    assert "joins more values than the parameter file contains" in refusal("4,3")


def test_a_graph_too_large_for_a_config_is_refused():
    write_model([("broadcast_add", "sum", ["data", "long"], {})], {"long": np.ones(300_000, np.float16)})
    assert "config exceed its limit of 200,000 values" in refusal("300000")
    write_model([("add_n", "sum", ["data"] * (symbol.MOST_INPUTS + 1), {})])
    assert "200,000 inputs in all" in refusal()


def test_arrays_of_another_model_are_refused_until_accepted():
    write_model(DENSE, ARRAYS | {"arg:fc2_weight": WEIGHT})
    result = run_command("import", SYMBOL, PARAMS, "--input-shape", 3, "--out", "run", status=2)
    assert "1 array that model-symbol.json does not use: 'fc2_weight'" in result.stderr
    assert not Path("run").exists()
    run_command("import", SYMBOL, PARAMS, "--input-shape", 3, "--out", "run", "--ignore-extra")


ODD_TEXTS = ["", "None", "0", "-1", "1", "2", "7", "-4", "True", "False", "nan", "inf", "1e-60", "1e60", "9999999999"]
ODD_TEXTS += [
    "()",
    "(1,)",
    "(0, 0)",
    "(2, 1)",
    "(-1, -1)",
    "(0, -4, -1)",
    "(-3, -2)",
    "(1, 0, 2)",
    "(None, 1)",
    "٣",
    "(",
]


def damage_graph(graph, rng):
    nodes = graph["nodes"]
    index = rng.choice([at for at, node in enumerate(nodes) if node["op"] != "null"])
    node, kind = nodes[index], rng.randrange(7)
    attributes = node.setdefault("attrs", {})
    if kind < 2 and attributes:
        attributes[rng.choice(list(attributes))] = rng.choice(ODD_TEXTS)
    elif kind == 2:
        node["op"], node["attrs"] = rng.choice(list(RULES)), rng.choice([attributes, {}])
    elif kind == 3 and node["inputs"]:
        rng.choice(node["inputs"])[:2] = rng.randrange(index + 1), rng.choice([0, 0, 0, 1])
    elif kind == 4:
        node["inputs"] = (node["inputs"] * 2)[: rng.randrange(4)]
    elif kind == 5:
        other = rng.choice(nodes)
        node["attrs"] = dict(other.get("attrs", {}))
        node["op"] = other["op"] if other["op"] != "null" else node["op"]
    else:
        graph["heads"] = [[rng.randrange(len(nodes)), 0]]


def damage_bytes(content, rng):
    at, size = rng.randrange(len(content)), rng.choice([1, 4, 8])
    odd = rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size), rng.randrange(9).to_bytes(size, "little"), b""])
    return content[:at] + odd + content[at + size :]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", sorted(os.listdir(SAVED)))
def test_damage_at_random_gives_a_model_or_a_clear_error(name):
    folder, refused = SAVED / name, 0
    x, _, head = expected(folder)
    for seed in range(CASES):
        rng, dims = random.Random(f"{name} {seed}"), x.shape[1:]
        text, content, kind = (folder / SYMBOL).read_bytes(), (folder / PARAMS).read_bytes(), seed % 8
        if kind < 4:
            graph = json.loads(text)
            for _ in range(rng.choice([1, 1, 2, 4])):
                damage_graph(graph, rng)
            text = json.dumps(graph).encode()
        elif kind == 4:
            text = damage_bytes(text, rng)
        elif kind == 5:
            dims = tuple(rng.choice([1, 2, 3, 4, 9, 50_000, *dims]) for _ in range(rng.choice([1, 2, 3, len(dims)])))
        else:
            content = damage_bytes(content, rng)
        paths = Path(f"{seed}.json"), Path(f"{seed}.params")
        paths[0].write_bytes(text)
        paths[1].write_bytes(content)
        try:
            model = read_model(*paths, dims, head)
        except UsageError as error:
            assert str(seed) in str(error) or "--input-shape" in str(error)  # it says where
            refused += 1
        else:
            shapes = {tensor: spec.shape for tensor, spec in model.task.network.tensors.items()}
            assert shapes == {tensor: values.shape for tensor, values in model.tensors.items()}
        for path in paths:
            path.unlink()
    assert CASES // 4 <= refused < CASES
