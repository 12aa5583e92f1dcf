# ViT-S with mixed RoPE on ImageNet-1k, from scratch. We have not run this recipe to the end.
#   torchrun --nproc-per-node 8 --no-python timm-rope-vit run "$TIMM/train.py" -c configs/imagenet_vit.yaml --data-dir DATA
# The hyperparameters are DeiT III's (Touvron et al., 2022) as RoPE-ViT (Heo et al., 2024) sets them: 400 epochs,
# weight decay 0.03, no drop path, and evaluation at crop 1.0.
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

model: vit_rope_mixed_small
drop_path: 0.0  # for ViT-S
model_kwargs:
  init_values: 1.0e-4

opt: lamb
lr: 4.0e-3
weight_decay: 0.03
clip_grad: 1.0
batch_size: 256  # per process: 2,048 on eight GPUs
epochs: 400
sched: cosine
warmup_epochs: 5
warmup_lr: 1.0e-6
min_lr: 1.0e-5

bce_loss: true
bce_target_thresh: 0.0  # every class in a mixed image is a full target
smoothing: 0.0
aa: 3a  # grey, solarize or blur
color_jitter: 0.3
mixup: 0.8
cutmix: 1.0
aug_repeats: 3
train_interpolation: bicubic
crop_pct: 1.0

amp: true
amp_dtype: bfloat16
workers: 8
