"""A suggestion fixes a typo, or translates a name. It never leads to another algorithm."""

import re
from typing import get_args

import pytest

from trainctl.core.errors import ConfigError
from trainctl.core.settings.convert import convert
from trainctl.ir.functions import Function
from trainctl.nn.initializers import Initializer
from trainctl.nn.layers import Layer
from trainctl.nn.losses import Loss
from trainctl.runs.history import improvement_sign
from trainctl.training.metrics import Metric
from trainctl.training.optimizers import Optimizer
from trainctl.training.schedules import Schedule

ABSENT = {
    Layer: "conv2d_transpose ConvTranspose2d deconv2d conv3d max_pool3d MaxUnpool2d LPPool2d dropout2d alpha_dropout "
    "group_norm batch_renorm embedding_bag lstm_cell xlstm cross_attention transformer_decoder unflatten random_zoom",
    Optimizer: "nadam radam padam adamax adamp adan amsgrad sparse_adam rprop sgld asgd lbsgd sgdw adafactor lamb",
    Function: "elu selu celu rrelu relu6 glu hardtanh hard_sigmoid log_softmax softmin softsign mish quick_gelu",
    Loss: "mape msle rmse kl_loss hinge mean_squared_logarithmic_error sigmoid_focal_cross_entropy pseudo_huber",
    Schedule: "exponential cosine_decay_restarts CosineAnnealingWarmRestarts ConstantLR MultiplicativeLR cyclic",
    Initializer: "xavier_normal glorot_normal he_uniform kaiming_uniform truncated_normal lecun_normal MSRAPrelu",
    Metric: "micro_f1 micro_recall f2 mape smape rmsle mcc balanced_accuracy pr_auc mean_squared_error",
}


def names_of(family):
    return list(get_args(family) or family.by_tag())


def refusal(value, family):
    with pytest.raises(ConfigError) as caught:
        convert(value, family)
    return str(caught.value)


@pytest.mark.parametrize("family", ABSENT)
def test_what_is_not_there_gets_the_list_of_what_is(family):
    for word in ABSENT[family].split():
        message = refusal(word, family)
        assert "Did you mean" not in message and "Write" not in message, message
        assert set(names_of(family)) <= set(re.findall(r"\w+", message)), message
        assert family is Function or "trainctl does not support it" in message


@pytest.mark.parametrize("family", ABSENT)
def test_every_doubled_or_swapped_letter_is_fixed(family):
    for name in names_of(family):
        doubled = {name[: i + 1] + name[i:] for i in range(len(name))}
        swapped = {name[:i] + name[i + 1] + name[i] + name[i + 2 :] for i in range(1, len(name) - 1)}
        for word in (doubled | swapped) - {name, "rrelu"}:
            assert f"Did you mean '{name}'?" in refusal(word, family), word


@pytest.mark.parametrize(
    ("word", "family", "advice"),
    [
        ("adm", Optimizer, "'adam'"),
        ("adamn", Optimizer, "'adam'"),
        ("rmsprob", Optimizer, "'rmsprop'"),
        ("embeding", Layer, "'embedding'"),
        ("embed", Layer, "'embedding'"),
        ("BatchNormalisation", Layer, "'batch_norm'"),
        ("ReLU", Layer, "{type: activation, function: relu}"),
        ("relue", Function, "'relu'"),
        ("prelu", Function, "a layer of its own"),
        ("crossentrpy", Loss, "'softmax_cross_entropy'"),
        ("StepLR", Schedule, "'factor'"),
        ("linear", Schedule, "{type: poly, power: 1}"),
        ("acurracy", Metric, "'accuracy'"),
        ("mse", Metric, "square root"),
        ("AdaptiveAvgPool2d", Layer, "With an output size of 1"),
        ({"type": "rmsprop", "gamma1": 0.5}, Optimizer, "'rho'"),
        ({"type": "rmsprop", "gamma2": 0.5}, Optimizer, "The keys here are"),
        ({"type": "sgd", "momentum_decay": 0.5}, Optimizer, "The keys here are"),
    ],
)
def test_slips_and_other_libraries_names_keep_their_advice(word, family, advice):
    assert advice in refusal(word, family)


@pytest.mark.parametrize(
    ("watched", "advice"),
    [
        ("validation_mape", None),
        ("validation_mse", None),
        ("valdation_mae", "validation_mae"),
        ("train_los", "train_loss"),
    ],
)
def test_early_stopping_is_not_led_to_another_metric(watched, advice):
    with pytest.raises(ConfigError) as caught:
        improvement_sign(watched, {"output": [convert("mae", Metric), convert("rmse", Metric)]})
    assert re.findall(r"Did you mean '(\w+)'", str(caught.value)) == [advice] * bool(advice)
