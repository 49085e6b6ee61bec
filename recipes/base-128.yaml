# BERT-base as in Devlin et al. (2018), first phase: 90% of the million steps, at length 128.
#   deepspeed --module fastbert pretrain --recipe base-128 --data CORPUS
model: base
output: runs/base-128
seq_len: 128
batch_size: 256
steps: 900000
lr: 1.0e-4
warmup_steps: 10000
# Where a decay to zero at step 1,000,000 stands at step 900,000.
final_lr: 1.0101e-5
eval_every: 10000
save_every: 10000
log_every: 100
