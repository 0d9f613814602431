# An adapter on GSM8K from the Hub, as plain questions and answers. 5% is held out for validation.
#   finetune run --config recipes/gsm8k.yaml
train: openai/gsm8k
subset: main
prompt: 'Q: {question}\nA:'
completion: " {answer}"
chat: false

method: lora
weight-decay: 0.01
compile: true
