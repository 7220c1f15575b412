# preftune ppo --config ppo-sentiment
# Teaches GPT-2 to continue the first words of a film review positively.
model: lvwerra/gpt2-imdb
data: stanfordnlp/imdb
prompt_tokens: [2, 7]
min_text_length: 201
min_reply_budget: 4
max_new_tokens: 29
reward_model: lvwerra/distilbert-imdb
reward_label: POSITIVE
batch_size: 128
num_ppo_epochs: 4
learning_rate: 1.41e-5
max_grad_norm: 0
kl_coef: 0.2
adaptive_kl_target: 6
horizon: 10000
max_eval_rows: 500
