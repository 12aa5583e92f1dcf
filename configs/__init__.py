"""YAML files for timm's train.py. `timm-rope-vit config` finds them in an installed package."""
