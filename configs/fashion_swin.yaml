# A small two-stage Swin on Fashion-MNIST in two epochs: a few minutes on two CPU cores.
#   python scripts/fashion_mnist.py data/fashion
#   timm-rope-vit run "$TIMM/train.py" -c configs/fashion_swin.yaml
# Change the encoding with --model swin_rope_mixed_tiny or --model swin_relbias_tiny.
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

data_dir: data/fashion
num_classes: 10

model: swin_rope_axial_tiny
drop_path: 0.0
model_kwargs:  # --model-kwargs on the command line replaces this whole block
  img_size: 28
  patch_size: 2  # a 14 x 14 map in four shifted windows, then 7 x 7 in one
  embed_dim: 32
  depths: [2, 2]
  num_heads: [1, 2]
  window_size: 7

input_size: [1, 28, 28]
mean: [0.286]
std: [0.353]
crop_pct: 1.0
no_aug: true  # two epochs do not overfit

opt: adamw
lr: 1.5e-3
weight_decay: 0.05
clip_grad: 1.0
batch_size: 64
epochs: 2
sched: cosine
sched_on_updates: true
warmup_epochs: 0  # train.py counts whole epochs, and this run is too short for one

device: cpu
workers: 1  # train.py needs at least one
checkpoint_hist: 1
