"""Bugs for `make mutations` to plant, each of a kind that small random cases miss.

A bug names a file, wherever in the package that lies; a snippet that occurs there once; and what replaces it. `check`
is the operator for `--only`, or one of CONFIGS. No bug may reach outside its buffers: a crash proves nothing.
"""

from typing import NamedTuple


class Bug(NamedTuple):
    name: str
    check: str
    file: str
    old: str
    new: str


def after(name, check, file, statement, added):
    return Bug(name, check, file, statement, f"{statement}; {added}")


# For bugs beyond the library's sizes: the network, the shape and type of x, and the `train` section.
CONFIGS = {
    "a large batch": ([{"type": "dense", "units": 3}], (3000, 4), "float32", {"batch_size": 3000, "threads": 1}),
    "many threads": ([{"type": "dense", "units": 3}], (64, 4), "float32", {"batch_size": 64, "threads": 24}),
    "a long text": ([{"type": "rnn", "hidden_size": 2}, "global_avg_pool"], (2, 2000, 1), "float32", {"threads": 1}),
    "bytes": ([{"type": "dense", "units": 3}], (8, 4), "uint8", {"threads": 1}),
}

BLOCKS = [
    after("backpropagation through time stops after 32 steps", "lstm", "recurrent.py",
          "first -= active[t]", "fill(carried, 2 * count * size * (steps - t > 32), 0.0)"),
    Bug("weight gradients lose the block offset past 256 rows", "dense", "matmul.py",
        "if given(step_table) else first_step + k)", "if given(step_table) else first_step * (a_row != 1) + k)"),
    Bug("a convolution under max pooling reads the wrong chunk past 64 windows", "conv2d", "argmax.py",
        "value = values[window * filters + f]", "value = values[(window - first) * filters + f]"),
    Bug("the zero-skipping gradient uses the wrong marks past input 48", "dense", "sparse_matmul.py",
        "words, in_any_row = marks + column // MARKS_PER_WORD * rows, 0", "words, in_any_row = marks, 0"),
    after("the state's gradient is dropped at one step in 500", "gru", "recurrent.py",
          "first -= active[t]", "fill(carried, 2 * count * size * (t % 500 == 499), 0.0)"),
    Bug("a cell's gradient stops at hidden unit 256", "lstm", "recurrent.py",
        "+ load(dh + (k * size + j), size - j)", "+ load(dh + (k * size + j), size - j) * (1.0 if j < 256 else 0.0)"),
    Bug("a recurrent bias sums 128 examples at most", "rnn", "recurrent.py",
        "from_input + first * width, active[t], width)", "from_input + first * width, min(active[t], 128), width)"),
    Bug("a middle block of the sum applies the ReLU", "dense", "matmul.py",
        "floor if block == blocks - 1 else", "floor if block == blocks - 1 or block == 1 else"),
    Bug("the third block of columns packs the second's", "dense", "matmul.py",
        "(first_step * b_row + j * b_column)", "(first_step * b_row + (j - 256 if j == 512 else j) * b_column)"),
    Bug("a table of steps loses the offset of its third block", "conv2d", "matmul.py",
        "step_table[first_step + k]", "step_table[first_step * (block < 2) + k]"),
    Bug("copied strips run on past a gap between patches", "conv2d", "matmul.py",
        "row_table[first + rows] == corner + rows", "row_table[first + rows] >= corner + rows"),
    Bug("the zero-skipping gradient forgets rows from 256 on", "dense", "sparse_matmul.py",
        "count += words[row] & (7 << shift) != 0", "count += words[row] & (7 << shift) != 0 and row < 256"),
    Bug("the input's gradient reads the wrong chunk past 96 pixels", "conv1d", "convolution.py",
        "dy + first * dy_row, dy_row", "dy, dy_row"),
    Bug("a convolution under max pooling loses its later groups of taps", "conv2d", "argmax.py",
        "for group in range(groups):", "for group in range(min(groups, 8)):"),
    Bug("a depthwise gradient skips the last pixel of a block", "conv2d", "depthwise.py",
        "min(first + DEPTHWISE_BLOCK, pixels)", "min(first + DEPTHWISE_BLOCK - (first > 0), pixels)"),
    Bug("a bias's gradient skips rows in a layer wider than 1,024", "layer_norm", "elementwise.py",
        "last = min(first + block, rows)", "last = min(first + block, rows); first += width > 1024"),
    Bug("a scale's gradient skips a row of each block", "scale", "formulas.py",
        "min(block + SUM_ROWS, first + rows)", "min(block + SUM_ROWS - 1, first + rows)"),
    Bug("batch_norm's backward sums skip a row of each block", "batch_norm", "batch_norm.py",
        "min(first + NORM_ROWS, rows)", "min(first + NORM_ROWS - 1, rows)"),
    Bug("a sparse gradient merges the wrong values past 63 rows", "embedding", "rows.py",
        "_add_row(header, ids[i], values + i * width)", "_add_row(header, ids[i], values + (i - first) * width)"),
    Bug("ids wrap at 16 bits on the way back", "embedding", "rows.py",
        "add_into(table + ids[i] * width", "add_into(table + (ids[i] & 65535) * width"),
    Bug("an argmax wraps at 16 bits", "max_pool2d", "pooling.py",
        "dx[argmax[pixel * channels + c] *", "dx[(argmax[pixel * channels + c] & 65535) *"),
    Bug("dropout's masks repeat after 1,024 values", "dropout", "dropout.py",
        "uniform(key, i - origin)", "uniform(key, (i - origin) % 1024)"),
    Bug("softmax's gradient sums the first 512 features", "activation", "formulas.py",
        "width - j, 0.0)", "width - j, 0.0) * (1.0 * (j < 512))"),
    Bug("a formula's tie for the maximum goes to the last vector", "formula", "formulas.py",
        "where(value > best, lane_numbers() + j, places)", "where(value < best, places, lane_numbers() + j)"),
    Bug("fused formulas read each other's terms", "formula", "fuse_formulas.py",
        "for term in member.terms])", "for term in sorted(member.terms, key=operation.terms.index)])"),
    Bug("a formula's branch that is not taken has a gradient", "formula", "functions.py",
        "if part in guarded and", "if False and"),
    Bug("a loss's gradient stops at row 512", "huber", "losses.py", "= slope * share", "= slope * share * (row < 512)"),
    Bug("a last block that is exactly full is skipped", "conv2d", "argmax.py",
        "for first in range(0, windows, ARGMAX_CHUNK):",
        "for first in range(0, windows - ARGMAX_CHUNK * (windows % ARGMAX_CHUNK == 0), ARGMAX_CHUNK):"),
    Bug("the gaps between average pooling's windows keep old gradients", "avg_pool2d", "pooling.py",
        "if not (tiled and covered):", "if not (tiled and covered) and stride_down <= size_down:"),
    Bug("2 × 2 windows at the edge read on into the next line", "max_pool2d", "pooling.py",
        "squares and 2 * out_width <= width", "squares"),
    Bug("a mean's gradient keeps the first window's divisor", "avg_pool2d", "pooling.py",
        "if tall * wide != places:", "if places == 1:"),
    Bug("last_step's other steps keep old gradients", "last_step", "pooling.py",
        "fill(dx, starts[count] * width, 0.0)", "pass"),
]  # fmt: skip

THREADS = [
    Bug("a split dense layer drops the third thread", "dense", "sharing.py",
        "total += load(floats_at(parts[other]) + ((first_row + row) * units + j), units - j)",
        "total += load(floats_at(parts[other]) + ((first_row + row) * units + j), (units - j) * (other != 2))"),
    Bug("a split layer's input gradient takes the wrong rows from the fifth thread", "dense", "sharing.py",
        "part + (first_row + row) * columns", "part + (first_row * (other != 4) + row) * columns"),
    Bug("a split layer reads the data unscaled", "dense", "batches.py",
        "types.float32(values[k]) * factor", "types.float32(values[k])"),
    Bug("the threads' gradients are summed for the first sixteen only", "scale", "sums.py",
        "for index in range(source_count):", "for index in range(min(source_count, 15)):"),
    Bug("the threads' gradients lose the block offset past 1,024 floats", "dense", "sums.py",
        "floats_at(sources[index]) + (offset + first)", "floats_at(sources[index]) + offset"),
    Bug("batch statistics leave out the ninth thread", "batch_norm", "sums.py",
        "total[i] += part[i]", "total[i] += part[i] * (index != 8)"),
    Bug("the training loop counts the targets of eight threads", "mse", "sums.py",
        "for index in range(part_count):", "for index in range(min(part_count, 8) if clear else part_count):"),
    Bug("a later thread starts from the first one's states", "gru", "recurrent.py",
        "initial_h, places[by_length[k]], size)", "initial_h, by_length[k], size)"),
]  # fmt: skip

TIES = [
    Bug("a tie in max pooling goes to the last", "max_pool2d", "pooling.py",
        "where(value > best, _as_lanes(pixel), winner)", "where(value < best, winner, _as_lanes(pixel))"),
    Bug("a tie goes to the last in 2 × 2 windows only", "max_pool2d", "pooling.py",
        "_contest(load_whole(upper), _as_lanes(pixel), load_whole(upper + channels), pixel + 1)",
        "_contest(load_whole(upper + channels), _as_lanes(pixel + 1), load_whole(upper), pixel)"),
    Bug("relu's slope is 1 at zero", "activation", "functions.py",
        "g, y: where(y > 0.0, g, 0.0)", "g, y: where(y < 0.0, 0.0, g)"),
    Bug("leaky_relu's slope is 1 at zero", "activation", "functions.py",
        "where(y > 0.0, g, LEAKY_SLOPE * g)", "where(y < 0.0, LEAKY_SLOPE * g, g)"),
    Bug("prelu's slope is 1 at zero", "prelu", "functions.py",
        "where(x > 0.0, g, g * slope)", "where(x < 0.0, g * slope, g)"),
    Bug("clip passes the gradient of values that it cut to the upper bound", "clip", "functions.py",
        "where(y < high, g, 0.0)", "where(y > high, 0.0, g)"),
    Bug("mae has a slope where it is exactly right", "mae", "losses.py", "1.0 * (error > 0)", "1.0 * (error >= 0)"),
]  # fmt: skip

RANGES = [
    after("softmax gives no gradient when confidently wrong", "softmax_cross_entropy", "losses.py",
          "gradient[label] -= weight * (1 - smoothing)", "fill(gradient, width * (highest - scores[label] > 16), 0.0)"),
    Bug("leaky_relu's slope is 0 below −2.5", "activation", "functions.py",
        "where(y > 0.0, g, LEAKY_SLOPE * g)", "where(y > 0.0, g, where(y < -0.025, 0.0, LEAKY_SLOPE * g))"),
    Bug("softmax overflows above 87", "softmax_cross_entropy", "losses.py",
        "highest = _row_max(scores, width)", "highest = min(row_max(scores, width), 20.0)"),
    Bug("softmax takes its maximum from the first 512 classes", "softmax_cross_entropy", "losses.py",
        "highest = _row_max(scores, width)", "highest = _row_max(scores, min(width, 512))"),
    Bug("relu's slope is 0 above 6", "activation", "functions.py",
        "g, y: where(y > 0.0, g, 0.0)", "g, y: where(y > 0.0, where(y > 6.0, 0.0, g), 0.0)"),
    Bug("sigmoid's slope is 0 above 0.99", "activation", "functions.py",
        "g * y * (1 - y)", "where(y > 0.99, 0.0, g * y * (1 - y))"),
    Bug("gelu's slope is 0 below −3", "activation", "functions.py",
        "g * (x * _NORMAL_PEAK", "where(x < -3.0, 0.0, g) * (x * _NORMAL_PEAK"),
    Bug("softplus's slope is 0 above 88", "activation", "functions.py",
        "g, x: g * sigmoid(x),", "g, x: where(x > 88.0, 0.0, g * sigmoid(x)),"),
    Bug("the logistic loss gives no gradient beyond 17", "sigmoid_cross_entropy", "losses.py",
        "(sigmoid(values) - truth) *", "where(values > 17.0, 0.0, sigmoid(values) - truth) *"),
    Bug("mse's slope is clipped at 100", "mse", "losses.py", "2 * error))", "min(2 * error, 100.0)))"),
    after("an LSTM clips the gradient that it carries", "lstm", "recurrent.py",
          "store(carry, dc * forget, left)", "carry[0] = min(carry[0], 50.0)"),
    Bug("layer_norm ignores a small epsilon", "layer_norm", "layer_norm.py",
        "/ width + epsilon)", "/ width + (epsilon if epsilon > 1e-4 else 0.9 * epsilon))"),
    after("an LSTM's memory is clipped at 10", "lstm", "recurrent.py",
          "store(c + j, cell, left)", "c[j] = max(min(c[j], 10.0), -10.0)"),
    Bug("batch_norm's variance cancels under a large mean", "batch_norm", "batch_norm.py",
        "variance = sums[width + j] / sums[2 * width] - mean * mean",
        "variance = sums[width + j] / sums[2 * width] - mean * mean * (1 + 2.0**-23)"),
    Bug("a maximum starts from −100", "global_max_pool", "pooling.py", "splat(-math.inf if", "splat(-100.0 if"),
    Bug("small inputs count as zeros", "dense", "sparse_matmul.py",
        "width - column - i) != 0.0", "width - column - i) + 1000.0 != 1000.0"),
    Bug("small gradients under max pooling count as zeros", "conv2d", "argmax.py",
        "entry += value != 0", "entry += abs(value) > 1e-8"),
]  # fmt: skip

DIVIDED = [
    Bug("the third thread skips its last row", "layer_norm", "sharing.py",
        "min(size * multiple, total - found[0])", "max(min(size * multiple, total - found[0]) - (part == 2), 0)"),
    Bug("a product divided by columns gives every thread the first biases", "dense", "matmul.py",
        "c.row, Along(added), added_row", "c.row, Along(added, int(added_row > 0)), added_row"),
    Bug("a product divided by rows gives every thread the first patches", "conv2d", "matmul.py",
        "Along(a.row_table)", "a.row_table"),
    Bug("threads that divide a zero-skipping product all read the first rows' marks", "dense", "skip_zeros.py",
        "Along(marks)", "marks"),
    Bug("a convolution's input gradient takes only its first turn", "conv1d", "team.py",
        "for turn in range(turns):", "for turn in range(1):"),
    Bug("a thread's dropout masks start again at its first row", "dropout", "dropout.py",
        "starts[example] * width\n", "max(starts[example], first_row) * width\n"),
    Bug("a later thread's average pooling reads the first examples' gradient", "avg_pool1d", "pooling.py",
        "dy = dy + out_starts[0] * channels", "dy = dy + 0"),
    Bug("threads that divide layer_norm all read the first rows' moments", "layer_norm", "norms.py",
        "Along(lane.buffer(2 * x.rows.most), 2)", "Along(lane.buffer(2 * x.rows.most), 0)"),
]  # fmt: skip

COMPILER = [
    Bug("a fork's gradient keeps only its last part", "network", "gradients.py",
        "graph.add(Add(gradients[x], part)) if x in gradients else part", "part"),
    Bug("a result overwrites an operand that is read once more", "network", "lane.py",
        "self._unread[buffer.allocation] == 1", "self._unread[buffer.allocation] <= 2"),
    Bug("a ReLU is fused although another layer reads what comes before it", "network", "fuse_relu.py",
        "            reader = graph.only_reader(operation.y)\n",
        "            reader = graph.only_reader(operation.y)\n"
        "            if any(getattr(other, 'function', '') == 'relu' for other in graph.readers(operation.y)):\n"
        "                changes[operation] = [replace(operation, relu=True)]\n"),
    Bug("the maxima stand in for the input of gelu", "conv2d", "slope_at_maxima.py",
        "slope.function in _AT_EACH_OUTPUT and slope.values[1] in pool.inputs",
        "slope.function in (*_AT_EACH_OUTPUT, \"gelu'\")"),
    Bug("a transpose of a sequence counts as a view", "transpose", "shapes.py",
        "return longer != sorted(longer)", "return longer != sorted(longer) and len(longer) > 2"),
    Bug("a layer that is split by inputs applies its ReLU to each partial sum", "dense", "split_by_inputs.py",
        "bias=None, relu=False,", "bias=None,"),
    Bug("a pass that is run again reads the examples in reverse", "gru", "passes.py",
        "None, forward.examples.indices)", "None, forward.examples.indices[::-1].copy())"),
]  # fmt: skip

ATTENTION = [
    Bug("the running sum is not rescaled when a later block has a higher score", "attention", "attention.py",
        "fma(load_whole(totals + j), shrink, total)", "load_whole(totals + j) + total"),
    Bug("the third block of keys does not rescale the output", "attention", "attention.py",
        "_scale_lanes(mixed + j, lanes, size, shrink)",
        "_scale_lanes(mixed + j, lanes, size * (first_key < 192), shrink)"),
    Bug("the backward pass lets a query see one later key, past the first block", "attention", "attention.py",
        "hidden = first_key - first_query - j if", "hidden = first_key - first_query - j - (first_query > 0) if"),
    Bug("the second block of queries overwrites the keys' gradient", "attention", "attention.py",
        "turn < last_turn", "turn < last_turn and first_query != 64"),
    Bug("the weights' dropout mask is left out of the scores' gradient", "attention", "attention.py",
        "share * factor, d_share * factor", "share * factor, d_share * gain"),
    Bug("a shared head gets its first reader's gradient twice", "attention", "attention.py",
        "parts + reader * size, size)", "parts, size)"),
    Bug("whole squares of a head are transposed in place of each other", "attention", "attention.py",
        "x + (i * x_row + j), x_row)", "x + (i * x_row + j % 48), x_row)"),
    Bug("the third thread skips its heads' gradient", "attention", "attention.py",
        "if unit % threads != thread:", "if unit % threads != thread or thread == 2:"),
    Bug("rotary angles repeat after 128 steps", "attention", "positions.py",
        "steps[row] * size", "steps[row] % 128 * size"),
    Bug("rotary positions use the first vector's frequencies for a wide head", "attention", "positions.py",
        "load(angles + j, left)", "load(angles, left)"),
    Bug("positions repeat after 512 steps", "position", "positions.py",
        "row - starts[example]", "(row - starts[example]) % 512"),
    Bug("rms_norm's gradient leaves out features past 1,024", "rms_norm", "rms_norm.py",
        "fma(product, load(weight + j, left), aligned)",
        "fma(product * (1.0 * (j < 1024)), load(weight + j, left), aligned)"),
    Bug("gelu_tanh's slope lacks the cubic's factor of three", "activation", "functions.py",
        "(3 * _CUBIC)", "_CUBIC"),
    Bug("an adapter's gradient is not scaled", "network", "elementwise.py",
        "if formula is not argument(0) else dy", "if formula.operands and float not in map(type, terms) else dy"),
]  # fmt: skip

SHORTCUTS = [
    Bug("Winograd's third block of channels overwrites the sums", "conv2d", "winograd.py",
        "block, offsets, c > 0,", "block, offsets, c == WINOGRAD_CHANNELS,"),
    Bug("kept planes of the weights' gradient lose the second chunk", "conv2d", "winograd.py",
        "adds = first > 0 and", "adds = turn > 0 and turn != 2 and"),
    Bug("a patch of zeros keeps its neighbours' rounding error", "conv2d", "winograd.py",
        "range(0 if turned else tiles)", "range(0)"),
    Bug("the input's gradient takes the top padding for the left", "conv2d", "winograd.py",
        "(2 - top, 2 - left)", "(2 - top, 2 - top)"),
    Bug("threads that divide Winograd's filters all read the first weights", "conv2d", "winograd.py",
        "operation.dy.width * by_filters)", "0)"),
    Bug("a fused sum is left out of batch_norm's gradient", "batch_norm", "batch_norm.py",
        "gradient += load(addend + at, left)", "gradient += 0.0"),
    Bug("a single row skips the last of an odd number of weights", "dense", "one_row.py",
        "range(depth - depth % _TOGETHER, depth)", "range(depth - depth % _TOGETHER, depth - depth % 2)"),
    Bug("a single row gives a tied table's last column to its neighbour", "dense", "one_row.py",
        "c[j + 2] += lane_sum(third)", "c[j + 2] += lane_sum(third if j + 3 < n else second)"),
    Bug("a row that skips its zeros applies the ReLU after each block", "dense", "sparse_rows.py",
        "floor if first_step + span == depth else -math.inf", "floor"),
    Bug("a row that skips its zeros takes a negative value for one", "dense", "sparse_rows.py",
        "SPARSE_STEPS + i)) != 0.0)", "SPARSE_STEPS + i)) > 0.0)"),
    Bug("bfloat16 reuses the first block of columns", "dense", "bfloat16.py",
        "if i == 0 or n > BLOCK_COLUMNS:", "if i == 0:"),
    Bug("bfloat16 counts the last of an odd number of steps twice", "dense", "bfloat16.py",
        "size if line + half < steps[3] else 0", "size"),
]  # fmt: skip

ENCODINGS = [
    Bug("a value on an edge gets both bins' slopes", "quantile_bins", "bins.py",
        "if lows[j] < values[sources[j]]", "if lows[j] <= values[sources[j]]"),
    Bug("the mean of softmaxes leaves out the classes past 512", "average", "average.py",
        "total += out[j]", "total += out[j] * (j < 512)"),
    Bug("a pixel that a crop repeats gets one gradient", "random_crop", "augmentation.py",
        "out[whole + channel] += x", "out[whole + channel] = x"),
]  # fmt: skip

REAL_SIZES = [
    Bug("a bias's gradient stops at row 2,048", "a large batch", "elementwise.py",
        "while first < rows:", "while first < min(rows, 2048):"),
    Bug("the threads' gradients are summed for the first twenty only", "many threads", "sums.py",
        "for index in range(source_count):", "for index in range(min(source_count, 19)):"),
    after("backpropagation through time stops after 1,500 steps", "a long text", "recurrent.py",
          "first -= active[t]", "fill(carried, 2 * count * size * (steps - t > 1500), 0.0)"),
    Bug("bytes are read as signed", "bytes", "batches.py",
        "result(values[k]) * factor if", "result(types.int8(values[k]) if per_line == 64 else values[k]) * factor if"),
]  # fmt: skip

BUGS = [*BLOCKS, *THREADS, *TIES, *RANGES, *DIVIDED, *COMPILER, *ATTENTION, *SHORTCUTS, *ENCODINGS, *REAL_SIZES]
