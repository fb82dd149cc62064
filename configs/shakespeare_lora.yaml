# LoRA: a pretrained language model, SmolLM2, learns Shakespeare through small adapters. Needs the extra `pretrained`.
data:
  source: tinyshakespeare
  sequence_length: 256  # in tokens of the model's own tokenizer
  limit: 72             # sequences of that length; remove it to read the whole text
  validation: 0.11
network:
  - {type: pretrained, name: trunk, model: HuggingFaceTB/SmolLM2-135M-Instruct, head: true}  # Apache-2.0, 269 MB
loss: softmax_cross_entropy
optimizer: {type: adamw, learning_rate: 0.001, lr_scheduler: cosine, clip_global_norm: 1}
params:
  - {match: "trunk.*", grad_req: null}          # frozen: no gradient, and no optimizer state
  - {match: "trunk.layers.*", lora: {rank: 8}}  # but each matrix gets an adapter
train: {epochs: 1, batch_size: 1, accumulation_steps: 4}
