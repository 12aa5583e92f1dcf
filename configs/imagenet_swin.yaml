# Swin-T with mixed RoPE on ImageNet-1k, from scratch. We have not run this recipe to the end.
#   torchrun --nproc-per-node 8 --no-python timm-rope-vit run "$TIMM/train.py" -c configs/imagenet_swin.yaml --data-dir DATA
# The hyperparameters are Swin's (Liu et al., 2021), which RoPE-ViT (Heo et al., 2024) keeps.
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

model: swin_rope_mixed_tiny
drop_path: 0.2  # 0.3 for small, 0.5 for base

opt: adamw
lr: 1.0e-3
weight_decay: 0.05
clip_grad: 5.0
batch_size: 128  # per process: 1,024 on eight GPUs
epochs: 300
sched: cosine
sched_on_updates: true
warmup_epochs: 20
warmup_lr: 1.0e-6
min_lr: 1.0e-5

smoothing: 0.1
aa: rand-m9-mstd0.5-inc1
mixup: 0.8
cutmix: 1.0
reprob: 0.25
train_interpolation: bicubic
crop_pct: 0.875

amp: true
amp_dtype: bfloat16
workers: 8
