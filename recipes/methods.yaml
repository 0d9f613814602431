# Four methods on the same maths problems: rows of question and answer, as in GSM8K's JSONL files.
#   finetune run --config recipes/methods.yaml --output-dir runs/methods/full --method full
#   finetune run --config recipes/methods.yaml --output-dir runs/methods/lora --method lora
#   finetune run --config recipes/methods.yaml --output-dir runs/methods/dora --peft-config recipes/dora.json
#   finetune run --config recipes/methods.yaml --output-dir runs/methods/ia3 --peft-config recipes/ia3.json --learning-rate 3e-3
#   finetune compare runs/methods
train: train.jsonl  # the same 5% is held out in each run
test: test.jsonl  # scored once, on the final model
prompt: 'Q: {question}\nA:'
completion: " {answer}"
chat: false
epochs: 2

metric: number
best-by: metric
