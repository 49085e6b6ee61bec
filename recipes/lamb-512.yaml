# BERT-large with LAMB, second phase: length 512 and a new warm-up.
#   deepspeed --module fastbert pretrain --recipe lamb-512 --data CORPUS
model: runs/lamb-128/model
optimizer_from: runs/lamb-128
output: runs/lamb-512
optimizer: lamb
seq_len: 512
batch_size: 32768
steps: 1563
lr: 4.0e-3
warmup_steps: 200
seed: 1
eval_every: 100
save_every: 100
log_every: 1
