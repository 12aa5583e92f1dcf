# Fine-tune a model that `timm-rope-vit fit` wrote. `prepare` prints this command, with your values:
#   timm-rope-vit run "$TIMM/train.py" -c configs/finetune_fitted.yaml --model local-dir:FOLDER --data-dir DATA
# The head is already good, so the run is short and gentle.
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

model: vit_relbias_dinov2_small.lvd142m_distilled
pretrained: true

opt: adamw
lr: 2.0e-5
layer_decay: 0.9
weight_decay: 0.05
clip_grad: 1.0
batch_size: 8
epochs: 5
sched: cosine
sched_on_updates: true
warmup_epochs: 1
warmup_lr: 1.0e-7

scale: [1.0, 1.0]  # with any ratio, each crop is the whole photo, as the fitted model saw it
ratio: [0.001, 1000.0]
color_jitter: 0.0
smoothing: 0.0  # it would undo the head's calibration

checkpoint_hist: 1
