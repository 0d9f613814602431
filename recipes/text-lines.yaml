# Full tuning of a local checkpoint on a text file, with one example on each line.
#   finetune run --config recipes/text-lines.yaml --model path/to/checkpoint
train: train.txt  # a valid.txt beside it is the validation data
method: full
max-steps: 50000
batch-size: 16
max-length: 512  # longer lines are split
optim: adamw_bnb_8bit  # made for CUDA; on a CPU, add --optim adamw_torch_fused
