# BERT-large with LAMB at a batch of 65,536, first phase. The figures are those of NVIDIA's DeepLearningExamples.
#   deepspeed --module fastbert pretrain --recipe lamb-128 --data CORPUS
model: large
output: runs/lamb-128
optimizer: lamb
seq_len: 128
batch_size: 65536
steps: 7038
lr: 6.0e-3
warmup_steps: 2000
eval_every: 200
save_every: 200
log_every: 1
