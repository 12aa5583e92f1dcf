# A small ViT on Fashion-MNIST, trained at several sizes with rescaled coordinates.
#   python scripts/fashion_mnist.py data/fashion
#   timm-rope-vit run "$TIMM/train.py" -c configs/fashion_any_size.yaml
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

data_dir: data/fashion
num_classes: 10

model: vit_rope_axial_tiny
gp: token
model_kwargs:  # --model-kwargs on the command line replaces this whole block
  img_size: 28
  patch_size: 4
  embed_dim: 64
  depth: 4
  num_heads: 2
  init_values: 0
  rope_coords: rescaled  # any grid covers the same extent as the training grid

# Each batch has one of these sizes, so the patches are seen at several levels of detail.
train_img_sizes: [20, 28, 40]
train_batch_sizes: [64, 64, 64]

input_size: [1, 28, 28]
mean: [0.286]
std: [0.353]
crop_pct: 1.0
scale: [1.0, 1.0]  # no random crop: the only augmentation is the horizontal flip
ratio: [1.0, 1.0]
color_jitter: 0.0
train_interpolation: bicubic

opt: adamw
lr: 2.0e-3
weight_decay: 0.05
clip_grad: 1.0
batch_size: 64
epochs: 1
sched: cosine
sched_on_updates: true
warmup_epochs: 0  # train.py counts whole epochs, and this run is too short for one

device: cpu
workers: 1  # train.py needs at least one
checkpoint_hist: 1
