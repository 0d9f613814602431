# Multiple choice with reasoning, in the chat template's thinking form. A row of choices.jsonl:
#   {"prompt": "Which floats? A. iron B. cork", "thought": "Cork is lighter than water.", "answer": "B"}
#   finetune run --config recipes/multiple-choice.yaml
model: Qwen/Qwen3-0.6B  # any model whose template takes reasoning
train: choices.jsonl
prompt: "{prompt}"
reasoning: "{thought}"
completion: "{answer}"
max-length: 2048
overflow: drop  # longer rows are left out, and counted

method: lora
lora-rank: 16
lora-alpha: 32
lora-dropout: 0.05
learning-rate: 1e-4
warmup: 0.03
epochs: 2

metric: choice  # the label after the reasoning
max-new-tokens: 1024  # an answer that is still reasoning by then is wrong
