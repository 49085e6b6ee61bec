# BERT-base, second phase: the last 10% of the steps at length 512, from the first phase's weights and optimizer.
#   deepspeed --module fastbert pretrain --recipe base-512 --data CORPUS
model: runs/base-128/model
optimizer_from: runs/base-128
output: runs/base-512
seq_len: 512
batch_size: 256
steps: 100000
lr: 1.0101e-5
warmup_steps: 0
seed: 1
eval_every: 2500
save_every: 2500
log_every: 100
