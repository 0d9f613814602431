"""From the user's files to tensors: load, normalise, tokenize, plan, collate."""
