# Fine-tune a pretrained ViT on whole images of any shape, with timm's NaFlex loader.
#   timm-rope-vit run "$TIMM/train.py" -c configs/finetune_naflex.yaml --data-dir DATA --num-classes N
# For a converted or exported ViT, add --model local-dir:FOLDER.
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

model: vit_rope_mixed_ape_small.augreg_in21k_ft_in1k  # AugReg's ViT-S, with RoPE that starts at zero
pretrained: true
drop_path: 0.1

# Every image keeps its shape, and is resized to at most this many patches. 196 patches of 16 px are 224 x 224 px.
naflex_loader: true
naflex_train_seq_lens: [128, 196, 256]  # each batch draws one
naflex_max_seq_len: 256  # for validation, and so for the exported model

opt: adamw
lr: 3.0e-4
layer_decay: 0.8  # each block learns at 0.8 of the rate of the next, its frequencies and tables included
weight_decay: 0.05
clip_grad: 1.0
batch_size: 64  # at the longest sequence; shorter ones get more images
epochs: 20
sched: cosine
sched_on_updates: true
warmup_epochs: 2
warmup_lr: 1.0e-6

scale: [0.3, 1.0]  # milder crops than in pretraining
aa: rand-m7-mstd0.5-inc1
smoothing: 0.1

checkpoint_hist: 3
