data: {source: chat}
network:
  - {type: pretrained, name: trunk, model: HuggingFaceTB/SmolLM2-135M-Instruct, head: true}
loss: softmax_cross_entropy
optimizer: {type: adamw, learning_rate: 5e-4}
params:
  - {match: "trunk.*", grad_req: null}
  - {match: "trunk.layers.*", lora: {rank: 8}}
train: {epochs: 2, batch_size: 1, accumulation_steps: 2}
