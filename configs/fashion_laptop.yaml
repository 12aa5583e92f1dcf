# The small ViT of fashion_vit.yaml, trained for seven epochs on a laptop's CPU.
#   python scripts/fashion_mnist.py data/fashion
#   timm-rope-vit run "$TIMM/train.py" -c configs/fashion_laptop.yaml
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

data_dir: data/fashion
num_classes: 10

model: vit_rope_mixed_tiny
gp: token
model_kwargs:  # --model-kwargs on the command line replaces this whole block
  img_size: 28  # sets the training grid; train.py does not pass input_size on
  patch_size: 4
  embed_dim: 96
  depth: 4
  num_heads: 3
  init_values: 0  # no layer scale: a shallow model needs none, and it slows a short run

input_size: [1, 28, 28]
mean: [0.286]
std: [0.353]
crop_pct: 1.0
no_aug: true  # seven epochs hardly overfit

opt: adamw
lr: 1.5e-3
weight_decay: 0.05
clip_grad: 1.0
batch_size: 64
epochs: 7
sched: cosine
sched_on_updates: true
warmup_epochs: 1

device: cpu
workers: 1  # train.py needs at least one
checkpoint_hist: 1
