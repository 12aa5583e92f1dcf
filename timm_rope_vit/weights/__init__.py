"""Move weights in and out: convert a timm model, export a training run, share the result."""
