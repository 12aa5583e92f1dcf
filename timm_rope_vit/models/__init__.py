"""The backbones, their entrypoints and the loading of published checkpoints."""
