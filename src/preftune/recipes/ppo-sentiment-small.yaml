# preftune ppo --config ppo-sentiment-small --data DATA
# Teaches distilgpt2 to continue the first words of a film review positively, on two CPU cores.
# DATA has a column named text, as stanfordnlp/imdb does.
model: distilbert/distilgpt2
prompt_tokens: [2, 7]
min_text_length: 201
max_new_tokens: 16
reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_label: POSITIVE
reward_clip: 1  # a positive review earns no more for further praise, which would only cost KL
batch_size: 64
mini_batch_size: 32
num_ppo_epochs: 1
lam: 1.0
kl_coef: 0.08
learning_rate: 5.0e-5
value_learning_rate: 1.0e-3
lr_scheduler_type: linear
max_steps: 150
max_eval_rows: 300
