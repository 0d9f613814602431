from finetune.cli import program

program()
