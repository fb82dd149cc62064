"""The networks of configs/ in PyTorch, with channels-last images, fused optimizers and packed sequences."""

import itertools

import torch
from torch import nn


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> list[nn.Module]:
    layers = [module for sizes in itertools.pairwise(widths) for module in (nn.Linear(*sizes), activation())]
    return [nn.Flatten(), *layers[:-1]]


def normed(channels_in: int, channels: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False), nn.BatchNorm2d(channels)]


class Stage(nn.Module):
    def __init__(self, channels_in: int, channels: int, stride: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(*normed(channels_in, channels, stride), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(*normed(channels, channels), nn.ReLU(inplace=True), *normed(channels, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.entry(x)
        return (x + self.residual(x)).relu_()


class PooledLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.out = nn.LSTM(64, 128, batch_first=True), nn.Linear(128, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(self.lstm(x)[0].max(1).values)


class TextGru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.out = nn.Embedding(5000, 128), nn.Linear(256, 4)
        self.gru = nn.GRU(128, 128, num_layers=2, bidirectional=True)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        ids = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        final = self.gru(ids._replace(data=self.table(ids.data)))[1]
        return self.out(torch.cat([final[-2], final[-1]], 1))


class WordModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.out = nn.Embedding(10_000, 200), nn.Linear(200, 10_000)
        self.lstm = nn.LSTM(200, 200, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(self.lstm(self.table(x))[0])


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.positions = nn.Embedding(65, 128), nn.Parameter(0.1 * torch.randn(64, 128))
        nn.init.normal_(self.table.weight, std=0.1)
        layers = (
            nn.TransformerEncoderLayer(128, 4, 512, 0, "gelu", batch_first=True, norm_first=True) for _ in range(4)
        )
        self.layers, self.out = nn.ModuleList(layers), nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 65))
        self.future = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.table(x) + self.positions
        for layer in self.layers:
            h = layer(h, self.future, is_causal=True)
        return self.out(h)


class Published(nn.Module):
    """The mean of its last hidden state, over real steps or over pixels, and a new output layer."""

    def __init__(self, name: str, features: int, classes: int, **options: bool) -> None:
        from transformers import AutoModel

        super().__init__()
        self.trunk, self.out = AutoModel.from_pretrained(name, **options).train(), nn.Linear(features, classes)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        if lengths is None:
            return self.out(self.trunk(x.contiguous(memory_format=torch.channels_last)).pooler_output.flatten(1))
        real = torch.arange(lengths.max()) < lengths[:, None]
        h = self.trunk(x[:, : real.shape[1]], attention_mask=real).last_hidden_state
        return self.out((h * real[..., None]).sum(1) / lengths[:, None])


class TwoOutputs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(*mlp(40, 128, 128, 128), nn.ReLU())
        self.kind, self.amount = nn.Linear(128, 5), nn.Linear(128, 1)

    def forward(self, x: torch.Tensor, kind: torch.Tensor, amount: torch.Tensor) -> torch.Tensor:
        h, losses = self.trunk(x), nn.functional
        return losses.cross_entropy(self.kind(h), kind, ignore_index=-1) + 0.5 * losses.huber_loss(
            self.amount(h), amount
        )


class Pairs(Published):
    """Both sides go through the model in one batch."""

    def __init__(self) -> None:
        super().__init__("sentence-transformers/all-MiniLM-L6-v2", 384, 1, add_pooling_layer=False)
        self.out = nn.Identity()

    def forward(self, x: torch.Tensor, answers: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        first, second = nn.functional.normalize(super().forward(torch.cat([x, answers]), lengths.repeat(2))).chunk(2)
        return nn.functional.cross_entropy(20 * first @ second.T, torch.arange(len(x)))


def lenet() -> list[nn.Module]:
    convolutions = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
    return [*(module for c in convolutions for module in (c, nn.ReLU(), nn.MaxPool2d(2))), *mlp(256, 120, 84, 10)]


def depthwise() -> list[nn.Module]:
    convolutions = [
        nn.Conv2d(3, 32, 3, padding=1),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Conv2d(32, 64, 1),
        nn.Conv2d(64, 64, 3, stride=2, padding=1, groups=64),
        nn.Conv2d(64, 128, 1),
    ]
    rectified = [module for convolution in convolutions for module in (convolution, nn.ReLU(inplace=True))]
    return [*rectified, nn.AdaptiveAvgPool2d(1), *mlp(128, 10)]


def resnet() -> list[nn.Module]:
    return [Stage(3, 32, 1), Stage(32, 64, 2), Stage(64, 128, 2), nn.AdaptiveAvgPool2d(1), *mlp(128, 10)]


LAYERS = {
    **dict.fromkeys(("mlp", "mlp_accum", "batch_1"), lambda: mlp(784, 128, 64, 10)),
    "lenet": lenet,
    "lstm": lambda: [PooledLstm()],
    "sparse": lambda: [nn.EmbeddingBag(1_000_000, 64, mode="mean", sparse=True), nn.Linear(64, 4)],
    "wide_mlp": lambda: mlp(1024, 1024, 1024, 1024, 10),
    "resnet": resnet,
    "resnet18": lambda: [Published("microsoft/resnet-18", 512, 10)],
    "minilm": lambda: [Published("sentence-transformers/all-MiniLM-L6-v2", 384, 4, add_pooling_layer=False)],
    "two_outputs": lambda: [TwoOutputs()],
    "contrastive": lambda: [Pairs()],
    "gpt": lambda: [Gpt()],
    "depthwise": depthwise,
    "gru_text": lambda: [TextGru()],
    "word_model": lambda: [WordModel()],
    "odd_sizes": lambda: mlp(301, 67, 33, activation=nn.Tanh),
}
SGD_RATES = {"mlp": 0.01, "mlp_accum": 0.01, "batch_1": 0.001}
ADAM_RATES = {"minilm": 5e-5, "contrastive": 5e-5, "resnet18": 1e-4}


def build(workload: str, device: str = "cpu") -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = LAYERS[workload]()
    net = (layers[0] if len(layers) == 1 else nn.Sequential(*layers)).to(device, memory_format=torch.channels_last)
    if workload == "sparse":
        return net, torch.optim.Adagrad(net.parameters(), 0.05)
    if workload in SGD_RATES:
        return net, torch.optim.SGD(net.parameters(), SGD_RATES[workload], 0.9, fused=True)
    return net, torch.optim.Adam(
        net.parameters(), ADAM_RATES.get(workload, 0.001), fused=True, capturable=device != "cpu"
    )
