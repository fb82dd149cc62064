"""An epoch of networks that nobody has tuned for."""

from typing import Any

from case import Case, hf, nn, np, trainctl
from makers import POOL, arrays, conv, dense, epoch, layer, tensors, torch_epoch


def chains(c: Case) -> float:
    """An epoch of a chain of layers. loop-* write the loop in Python, with Module and Trainer."""
    w, batch, classes, side, ids = 8 * c.draw(4, 7), c.draw(9, 30), c.draw(3, 30), c.draw(45, 75), 0
    count, shape, head = 3 * batch, (3, side, side), [POOL, *dense(classes)]
    if c.name.endswith(("small", "large")):
        low, batch, steps = (60, c.draw(17, 63), 300) if "small" in c.name else (700, c.draw(150, 400), 8)
        count, shape, rest = steps * batch, (c.draw(low, 2 * low),), [layer("batch_norm"), layer("dropout", rate=0.2)]
        layers = [part for _ in range(3) for part in (dense(c.draw(low, 2 * low), 0)[0], *rest)] + dense(classes)
    elif c.name == "mobilenet":
        blocks = [conv(4 * w, 1) + conv(4 * w, k, s, 4 * w) + conv(w, 1)[:2] for k in (3, 5) for s in (2, 1)]
        layers = sum(blocks, conv(w, 3, 2)) + head
    elif c.name == "grouped":
        layers = conv(2 * w, 7, 2) + conv(4 * w, 3, 1, w) + conv(4 * w, 3, 2, 8) + conv(8 * w, 3, 1, w // 2) + head
    elif c.name == "dilated":
        layers = conv(w + 1, 5, 2) + conv(w + 3, 3, dilation=2) + conv(w + 5, 3, dilation=4) + conv(w, 3, 2) + head
    elif c.name == "softmax":
        ids = classes = c.draw(30_000, 60_000)
        shape, layers = (c.draw(12, 24),), [layer("embedding", input_dim=ids, output_dim=c.draw(90, 170)), *dense(ids)]
    else:
        count, shape, (kernel, groups) = 6 * batch, (c.draw(400, 900), 7), (15, 2 * w) if "depth" in c.name else (3, 1)
        layers = sum((conv(2 * w, kernel, 1, groups, d, 1) for d in (1, 2, 4, 8)), conv(2 * w, 7, 2, dims=1)) + head
    data = arrays(c, count, shape, classes, ids)
    if c.side != "trainctl" or not c.name.startswith("loop"):
        return epoch(c, data, layers, batch)
    (x, y), module = np.load("data.npz").values(), trainctl.Module(layers, shape, loss="softmax_cross_entropy")
    trainer = trainctl.Trainer(module.parameters, "adamw")

    def update(chosen: Any) -> None:
        module.forward(x[chosen], train_mode=True)
        trainer.step(module.backward(labels=y[chosen]).targets)

    return c.best(lambda: list(map(update, c.random.permutation(count).reshape(-1, batch))))


def tagger(c: Case) -> float:
    words, width, hidden, tags, batch = c.draw(3000, 9000), c.draw(50, 130), c.draw(90, 220), 17, c.draw(9, 40)
    data = arrays(c, 8 * batch, (c.draw(40, 90),), tags, words, ragged=True)
    if c.side != "torch":
        reader = layer("gru", hidden_size=hidden, bidirectional=True)
        return epoch(c, data, [layer("embedding", input_dim=words, output_dim=width), reader, *dense(tags)], batch)
    x, y, lengths = tensors()
    parts = [nn.Embedding(words, width), nn.GRU(width, hidden, bidirectional=True), nn.Linear(2 * hidden, tags)]

    def scores(chosen: Any) -> tuple[Any, Any]:
        ids, labels = (nn.utils.rnn.pack_padded_sequence(a[chosen], lengths[chosen], True, False) for a in (x, y))
        return parts[2](parts[1](ids._replace(data=parts[0](ids.data)))[0].data), labels.data

    return torch_epoch(c, nn.ModuleList(parts), scores, len(x), batch)


def attention(c: Case) -> float:
    """The peer builds a random model and saves it, and trainctl reads that as a pretrained layer."""
    heads, is_vit, is_long, rank = 2 * c.draw(2, 3), c.name == "vit", "long" in c.name, c.draw(4, 16)
    width, steps = heads * 8 * c.draw(5, 9), c.draw(2000, 3000) if is_long else c.draw(512, 800)
    side, words, batch = 8 * c.draw(8, 14), c.draw(500, 2000), c.draw(8, 16) if is_vit else 1
    data = arrays(c, 2 * batch, (3, side, side), 10) if is_vit else arrays(c, 2 - is_long, (steps,), words, words)
    if c.side != "transformers":
        adapters = [{"match": "trunk.*", "grad_req": None}, {"match": "trunk.layers.*", "lora": {"rank": rank}}]
        layers = [layer("pretrained", name="trunk", model="model", head=True)]
        return epoch(c, data, layers, batch, params=adapters if c.name == "lora" else [])
    sizes = {"hidden_size": width, "intermediate_size": c.draw(2 * width, 4 * width), "num_attention_heads": heads}
    sizes |= {"num_hidden_layers": 1 if is_long else 3, "max_position_embeddings": steps, "use_cache": False}
    if is_vit:
        model = hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=side, patch_size=8, num_labels=10))
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=words))
    model.save_pretrained("model")
    if c.name == "lora":
        for base in [m for m in model.requires_grad_(False).model.modules() if isinstance(m, nn.Linear)]:
            base.lora = nn.Sequential(*map(nn.Linear, (base.in_features, rank), (rank, base.out_features), [False] * 2))
            base.register_forward_hook(lambda module, given, result: result + 2 * module.lora(given[0]))
    x, y = tensors()
    return torch_epoch(c, model, lambda chosen: (model(x[chosen]).logits, y[chosen]), len(x), batch)
