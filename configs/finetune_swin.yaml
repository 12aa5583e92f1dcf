# Fine-tune a pretrained Swin on a folder of images: DATA/train/CLASS/ and DATA/validation/CLASS/.
#   timm-rope-vit run "$TIMM/train.py" -c configs/finetune_swin.yaml --data-dir DATA --num-classes N
# For a converted or exported model, add --model local-dir:FOLDER.
# Size, mean and std come from the weights. For another size, add --img-size 384: the window stays at 7.
device_modules: [timm_rope_vit]  # makes a plain `python train.py` import the plugin

model: swin_relbias_tiny.ms_hf_in1k
pretrained: true
drop_path: 0.1

opt: adamw
lr: 2.0e-4
layer_decay: 0.9  # each block learns at 0.9 of the rate of the next, its frequencies and tables included
weight_decay: 0.05
clip_grad: 5.0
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
