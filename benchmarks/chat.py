"""LoRA on conversations of about 512 tokens, beside transformers with PEFT. Both compute in float32.

As a program, it is the parts that need those libraries.
"""

import json
import random
import sys
import time
from pathlib import Path

from measure import Bench, print_table, run

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
QWEN |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
WORDS = "the a of to and in order lamp chair send today where price small please thanks can we you is".split()  # noqa: SIM905
WINDOW = 2


def lora(bench: Bench) -> None:
    run(sys.executable, __file__, "publish", qwen := bench.scratch / "qwen")
    models = {"SmolLM2-135M": (SMOLLM, 4), "Qwen2.5-0.5B's shape": (qwen, 2)}
    rows = (_row(bench, name, *rest) for name, rest in models.items())
    print_table(("seconds for a conversation, MiB", "trainctl", "recomputing", "PEFT", "folder"), rows)


def _row(bench: Bench, name: str, model: object, count: int) -> list[str]:
    write_conversations(data := bench.scratch / "chats.jsonl", count)
    found = []
    for recomputes in ("false", "true"):
        settings = f"network.trunk.model={model}", f"train.recompute={recomputes}"
        bench.train("chat", *settings, "train.max_updates=0", data=data)  # compiles
        found.append((bench.train("chat", *settings, data=data), *bench.last_epochs()))
    peer = run(sys.executable, "-W", "ignore", __file__, "train", model, data)
    figures = [(seconds, process) for process, seconds, _ in found] + [(peer.json, peer)]
    size = sum(path.stat().st_size for path in (bench.scratch / "run").rglob("*") if path.is_file())
    cells = (f"{seconds / count:.2f}, {process.mebibytes:,.0f}" for seconds, process in figures)
    return [name, *cells, f"{size / 2**20:,.0f}"]


def write_conversations(path: Path, count: int) -> None:
    """Two turns each. Half of the words are in the answers."""
    draw = random.Random(0)

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(105, 130)))}

    lines = (json.dumps({"messages": [message(role) for role in ("user", "assistant") * 2]}) for _ in range(count))
    path.write_text("\n".join(lines))


def publish(folder: str) -> None:
    """Random weights in bfloat16, with SmolLM2's tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    AutoModelForCausalLM.from_config(Qwen2Config(**QWEN), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)


def train(model: str, data: str) -> None:
    """Prints the second epoch's seconds."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, examples = AutoTokenizer.from_pretrained(SMOLLM), []
    for line in Path(data).read_text().splitlines():
        messages = json.loads(line)["messages"]

        def ids(count: int, messages: list[dict[str, str]] = messages) -> list[int]:
            return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=count % 2)["input_ids"]

        labels = torch.full_like(x := torch.tensor([ids(len(messages))]), -100)
        for turn in range(1, len(messages), 2):
            answer = slice(len(ids(turn)), len(ids(turn + 1)) - 1)
            labels[0, answer] = x[0, answer]
        examples.append((x, labels))
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    network = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), adapters).train()
    optimizer = torch.optim.AdamW([own for own in network.parameters() if own.requires_grad], 5e-4, fused=True)
    for _ in range(2):
        started = time.perf_counter()
        for number, (x, labels) in enumerate(examples, 1):
            network(x, labels=labels, use_cache=False).loss.backward()
            if not number % WINDOW:
                optimizer.step()
                optimizer.zero_grad()
    print(time.perf_counter() - started)


if __name__ == "__main__":
    {"publish": publish, "train": train}[sys.argv[1]](*sys.argv[2:])
