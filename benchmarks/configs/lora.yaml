# The shape of SmolLM2-135M, at random weights.
data: {source: npz, validation: 0.25}
network:
  - {type: embedding, name: tokens, input_dim: 49152, output_dim: 576}
  - type: block
    name: body
    repeat: 30
    layers:
      - type: block
        residual: true
        layers:
          - rms_norm
          - {type: attention, heads: 9, kv_heads: 3, causal: true, rotary: 100000, use_bias: false}
      - type: block
        residual: true
        layers:
          - {type: rms_norm, name: norm}
          - {type: dense, name: gate, units: 1536, activation: silu, use_bias: false}
          - {type: dense, name: up, units: 1536, use_bias: false, inputs: [norm]}
          - {type: multiply, inputs: [gate, up]}
          - {type: dense, name: down, units: 576, use_bias: false}
  - rms_norm
  - {type: dense, units: 49152, use_bias: false, share: tokens}
loss: softmax_cross_entropy
optimizer: {type: adamw, learning_rate: 2e-4}
params:
  - {match: "*", grad_req: null}
  - {match: "body.*", lora: {rank: 8}}
train: {epochs: 1, batch_size: 1}
