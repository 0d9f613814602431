"""What steers the stock Trainer: arguments, callbacks, checkpoints and the rehearsal."""
