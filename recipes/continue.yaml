# Adapt the published BERT-base to your own text, at the low rate that Google's README advises for that.
#   fastbert prepare TEXT --output CORPUS --tokenizer google-bert/bert-base-uncased
#   deepspeed --module fastbert pretrain --recipe continue --data CORPUS
model: google-bert/bert-base-uncased
output: runs/continued
seq_len: 512
batch_size: 64
steps: 10000
lr: 2.0e-5
