"""What someone probably meant by a key or a value that does not exist."""

import re
from collections.abc import Collection

from trainctl.core.wording import suggestion

# Ours, then what PyTorch, Keras, MXNet and Hugging Face call it. Compared without case, `_` or `-`.
OTHER_NAMES = {
    "learning_rate": "lr base_lr eta initial_learning_rate",
    "wd": "weight_decay l2 decay",
    "clip_global_norm": "max_grad_norm clip_grad_norm global_clipnorm clipnorm max_norm grad_clip gradient_clip_val",
    "clip_gradient": "clipvalue clip_value clip_grad_value",
    "lr_scheduler": "scheduler schedule lr_schedule lr_scheduler_type",
    "epsilon": "eps",
    "beta1": "betas b1",
    "beta2": "b2",
    "rho": "alpha gamma1",
    "warmup_updates": "warmup warmup_steps num_warmup_steps",
    "total_updates": "t_max total_steps decay_steps total_iters max_update num_training_steps",
    "final_lr": "eta_min min_lr end_learning_rate",
    "every": "step step_size decay_steps",
    "factor": "gamma decay_rate step_lr factor_scheduler",
    "milestones": "step steps boundaries",
    "epochs": "num_epochs num_epoch n_epochs max_epochs num_train_epochs nb_epoch",
    "batch_size": "batch bs micro_batch_size per_device_train_batch_size",
    "accumulation_steps": "gradient_accumulation_steps accumulate_grad_batches grad_accum grad_accum_steps accumulate",
    "max_updates": "max_steps max_iter",
    "checkpoint_every": "save_steps save_freq save_every",
    "checkpoint_seconds": "save_checkpoint_secs save_checkpoints_secs train_time_interval",
    "threads": "num_threads workers num_workers n_jobs",
    "grad_req": "requires_grad trainable freeze frozen",
    "lr_mult": "lr lr_scale learning_rate",
    "wd_mult": "wd weight_decay",
    "metric": "monitor",
    "seed": "random_seed random_state manual_seed",
    "network": "model layers net architecture",
    "data": "dataset",
    "loss": "criterion loss_fn objective",
    "optimizer": "optim opt",
    "train": "training trainer fit",
    "params": "parameters param_groups",
    "init": "initializer kernel_initializer weight_init",
    "init_from": "pretrained weights checkpoint",
    "extends": "base include inherit defaults _base_",
    "validation": "val valid dev validation_split validation_data val_split",
    "target": "label labels y target_column label_column",
    "source": "dataset name format type",
    "delimiter": "sep separator",
    "missing_values": "na_values",
    "max_vocabulary": "vocab_size num_words max_tokens",
    "max_length": "maxlen max_len",
    "sequence_length": "seq_len seq_length bptt block_size",
    "class_weight": "weight class_weights",
    "units": "out_features num_hidden output_dim hidden_size size",
    "hidden_size": "units num_hidden state_size hidden_dim",
    "channels": "out_channels filters num_filter",
    "kernel": "kernel_size size",
    "size": "kernel_size pool_size kernel",
    "padding": "pad",
    "dilation": "dilation_rate dilate",
    "use_bias": "bias",
    "rate": "p prob dropout",
    "input_dim": "num_embeddings vocab_size",
    "output_dim": "embedding_dim dim units",
    "sparse_grad": "sparse",
    "activation": "nonlinearity act act_type",
    "function": "activation act_type",
    "shape": "target_shape",
    "axes": "dims perm",
    "slope": "negative_slope alpha",
    "sigma": "std stddev",
    "dense": "linear fc fully_connected",
    "attention": "self_attention multi_head_attention",
    "transformer": "transformer_encoder",
    "rms_norm": "rms_normalization",
    "l2_normalize": "l2_normalization",
    "conv1d": "convolution1d",
    "conv2d": "conv convolution convolution2d",
    "max_pool2d": "max_pooling2d max_pool pooling",
    "avg_pool2d": "average_pooling2d avg_pool",
    "max_pool1d": "max_pooling1d",
    "avg_pool1d": "average_pooling1d",
    "global_avg_pool": "global_average_pooling1d global_average_pooling2d global_avg_pool1d global_avg_pool2d",
    "global_max_pool": "global_max_pooling1d global_max_pooling2d global_max_pool1d global_max_pool2d",
    "batch_norm": "batch_norm1d batch_norm2d batch_normalization bn",
    "layer_norm": "layer_normalization",
    "rnn": "simple_rnn",
    "concat": "concatenate cat",
    "transpose": "permute",
    "silu": "swish",
    "softplus": "softrelu",
    "softmax_cross_entropy": "cross_entropy cross_entropy_loss ce categorical_crossentropy nll_loss softmax "
    "sparse_categorical_crossentropy softmax_cross_entropy_loss softmax_ce_loss softmax_output",
    "sigmoid_cross_entropy": "bce bce_loss bce_with_logits_loss binary_crossentropy sigmoid_bce_loss "
    "sigmoid_binary_cross_entropy_loss",
    "mse": "mse_loss mean_squared_error l2 l2_loss",
    "mae": "l1 l1_loss mean_absolute_error",
    "huber": "huber_loss smooth_l1_loss",
    "output_sum": "make_loss",
    "nag": "nesterov",
    "cosine": "cosine_annealing_lr cosine_decay cosine_scheduler",
    "multi_factor": "multi_step_lr piecewise_constant_decay multi_factor_scheduler",
    "poly": "polynomial polynomial_lr polynomial_decay poly_scheduler",
    "xavier": "glorot glorot_uniform xavier_uniform",
    "he": "kaiming kaiming_normal he_normal msra",
    "normal": "random_normal gaussian",
    "uniform": "random_uniform",
    "accuracy": "acc",
    "auc": "roc_auc auroc",
    "rmse": "root_mean_squared_error",
    "top_k_accuracy": "top_k_categorical_accuracy",
    "tinyshakespeare": "shakespeare",
    "null": "none false frozen freeze",
}
_INFERRED = "Input sizes are inferred: remove it."
_ACTIVATIONS = ("relu", "sigmoid", "tanh", "softplus", "leaky_relu", "gelu", "gelu_tanh", "silu", "softmax")
# Words with no one-word replacement.
ADVICE = {
    **dict.fromkeys(("infeatures", "inchannels", "inputsize", "inputshape", "numfeatures"), _INFERRED),
    "nesterov": "Nesterov momentum is an optimizer of its own: type: nag.",
    "batchfirst": "The batch always comes first: remove it.",
    "returnsequences": "Recurrent layers return every step. Add a last_step layer to keep only the last.",
}
# What others have and we lack, although its name is within a slip of one of ours.
_ABSENT_KEYS = "gamma2 momentum_decay lr_decay clip_weights output_padding recurrent_activation recurrent_dropout"
_ABSENT_CHOICES = """
    adamax adamod adamp adams adamz adan amsgrad madgrad rprop sgdm sgdp sgdr sgdw sgld
    elu glu selu rrelu reglu geglu softmin conv2d_t conv1d_t conv_t2d conv_t1d conv2d_lstm min_pool1d min_pool2d
    max_unpool1d max_unpool2d batch_renorm random_clip random_drop cnn transformer_decoder
    mape mase msle rmsle rmspe mse map mcc micro_f1 micro_precision micro_recall qmnist constant_lr
    float16
"""
# Of a name that we lack: a choice that must be on offer, and how to get the same thing from it.
_INSTEAD = {
    **dict.fromkeys(("linear", "linearlr"), ("poly", "A linear decay is {type: poly, power: 1}.")),
    "mse": ("rmse", "rmse is its square root."),
    "float16": ("bfloat16", "float16 is not supported; bfloat16 is a different 16-bit format."),
    "sgdm": ("sgd", "Momentum is a key of sgd."),
    "prelu": ("leaky_relu", "It has a learned weight, so it is a layer of its own: {type: prelu}."),
    **{
        f"adaptive{kind}pool{axes}d": (pool, f"With an output size of 1 it is {pool}.")
        for kind, pool in (("avg", "global_avg_pool"), ("max", "global_max_pool"))
        for axes in (1, 2)
    },
}


def same_word(word: str, known: Collection[str]) -> str | None:
    """The known name that this is, in other spelling or in another library's terms."""
    wanted = _bare(word)
    for name in known:
        if _bare(name) == wanted:
            return name
    return next((name for name in known if wanted in map(_bare, OTHER_NAMES.get(name, "").split())), None)


def suggest(word: str, known: Collection[str]) -> str:
    """The likely fix, or "". Only for trainctl's own words, which other libraries spell otherwise."""
    if name := same_word(word, known):
        return f"Did you mean '{name}'?"
    if _bare(word) in ADVICE:
        return ADVICE[_bare(word)]
    spellings = {} if same_word(word, _ABSENT_KEYS.split()) else _spellings(known)
    return suggestion(_bare(word), spellings, likeness=0.7, meanings=spellings).lstrip()


def suggest_choice(word: str, known: Collection[str]) -> str:
    """As `suggest`, among algorithms. There a similar name is mostly another algorithm, so only a slip counts."""
    functions = _ACTIVATIONS if {"dense", "activation"} <= set(known) else ()
    name = meant_choice(word, [*known, *functions])
    if name in functions:
        return f"Write {{type: activation, function: {name}}}, or give the layer before it an activation key."
    offered, instead = _INSTEAD.get(_bare(word), ("", ""))
    return f"Did you mean '{name}'?" if name else instead * (offered in known)


def _spellings(known: Collection[str]) -> dict[str, str]:
    others = {_bare(other): name for name in known for other in OTHER_NAMES.get(name, "").split() if len(other) > 5}
    return others | {_bare(name): name for name in known}


def meant_choice(word: str, known: Collection[str]) -> str | None:
    """The same word; or else the name that is the fewest slips away, or that the word is most of the start of."""
    typed, spellings = _bare(word)[:100], _spellings(known)
    if (name := same_word(word, known)) or typed in map(_bare, _ABSENT_CHOICES.split()):
        return name
    near = {}
    for name in spellings:
        length = len(name.removesuffix("loss"))  # or l1_loss would be two slips from kl_loss
        is_cut_short = name.startswith(typed) and 2 * len(typed) > max(length, 4)
        slips = 1 if is_cut_short else _slips(typed, name)
        if slips <= 1 + (length > 5) + (length > 15) and not _is_relative(typed, name):
            near[name] = slips, len(set(typed) ^ set(name))
    return spellings[min(near, key=near.__getitem__)] if near else None


def _is_relative(typed: str, name: str) -> bool:
    """Such are named by a prefix (nadam), a suffix (adamwr), a number (conv3d), an initial (celu) or initials (mre)."""
    if len(name) < 4 and not set(name) <= set(typed):
        return True
    if typed.endswith(name):
        return typed != name[0] + name
    has_suffix = typed.startswith(name) and len(typed) > len(name) + 1
    has_number = any(map(str.isdigit, typed)) and re.sub(r"\d", "", typed) == re.sub(r"\d", "", name)
    has_initial = len(name) < 5 and typed[1:] == name[1:]
    return has_suffix or has_initial or (has_number and set(typed) != set(name))


def _slips(typed: str, name: str) -> int:
    """How many letters were added, left out, replaced, or swapped with the next."""
    rows = [list(range(len(name) + 1))]
    for i, letter in enumerate(typed, 1):
        row = [i]
        for j, wanted in enumerate(name, 1):
            row.append(min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != wanted)))
            if i > 1 and j > 1 and typed[i - 2 : i] == wanted + name[j - 2]:
                row[j] = min(row[j], rows[-2][j - 2] + 1)
        rows.append(row)
    return rows[-1][-1]


def punctuation_advice(word: str) -> str:
    """For text that YAML cut up differently from how its writer meant."""
    if re.search("[“”‘’„]", word):
        return "It has typographic quotes: use straight ones."
    if re.fullmatch(r"[-+]?\d+(,\d+)+", word):
        return "Write numbers with a decimal point and no thousands separator."
    if re.match(r"\w+:\S", word):
        return "Put a space after the colon."
    if re.match(r"\w+ ?=", word):
        return "Write key: value, with a colon."
    if re.match(r"-[{a-z]", word):
        return "Put a space after the dash."
    return ""


def _bare(word: str) -> str:
    return re.sub(r"[-_\s]", "", word.lower()).removeprefix("torch.").removeprefix("nn.")
