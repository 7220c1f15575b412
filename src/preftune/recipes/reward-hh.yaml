# preftune reward --config reward-hh
# A reward model for helpful and harmless dialogue. Pairs of over 512 tokens are counted and left out.
model: distilbert/distilbert-base-uncased
data: Anthropic/hh-rlhf
dataset_test_split: test
max_length: 512
overlong: drop
batch_size: 64
learning_rate: 1.41e-5
disable_dropout: false
gradient_checkpointing: true
logging_steps: 10
eval_steps: 500  # the test split is large, so not at every log
