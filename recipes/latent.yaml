# A latent head on a frozen model: it maps each last hidden state to the next token's embedding.
#   finetune run --config recipes/latent.yaml
train: openai/gsm8k
subset: main
prompt: 'Q: {question}\nA:'
completion: " {answer}"
chat: false

objective: latent  # the loss is 1 - cosine; latent-mse adds mean squared error
learning-rate: 5e-4
warmup: 10  # steps
set:
  adam_beta1: 0.9
  adam_beta2: 0.95
