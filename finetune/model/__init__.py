"""The model: loading it, the one forward, its shortcuts and the probes that prove them."""
