# Fine-tune a pretrained ViT on a folder of images: DATA/train/CLASS/ and DATA/validation/CLASS/.
#   timm-rope-vit run "$TIMM/train.py" -c configs/finetune_vit.yaml --data-dir DATA --num-classes N
# For a converted or exported model, add --model local-dir:FOLDER.
# Size, mean and std come from the weights. For another size, add --img-size 384: the model needs no change.
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

model: vit_rope_axial_small.anysize
pretrained: true
drop_path: 0.1

opt: adamw
lr: 3.0e-4
layer_decay: 0.8  # each block learns at 0.8 of the rate of the next, its frequencies and tables included
weight_decay: 0.05
clip_grad: 1.0
batch_size: 64
epochs: 20
sched: cosine
sched_on_updates: true
warmup_epochs: 2
warmup_lr: 1.0e-6

scale: [0.3, 1.0]  # milder crops than in pretraining
aa: rand-m7-mstd0.5-inc1
smoothing: 0.1

checkpoint_hist: 3
