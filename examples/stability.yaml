# A model that is deep and narrow enough to show unstable gains on a CPU. `make stability` trains it.
num_hidden_layers: 24
first_k_dense_replace: 24
hidden_size: 32
intermediate_size: 96
vocab_size: 1024
sequence_length: 64
embedding_lr_scale: 1
