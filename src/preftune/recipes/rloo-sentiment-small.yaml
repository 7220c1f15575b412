# preftune grpo --config rloo-sentiment-small --data DATA
# Teaches distilgpt2 to continue the first words of a film review positively at a low KL, on two CPU cores.
# DATA has a column named text, as stanfordnlp/imdb does.
model: distilbert/distilgpt2
use_peft: true
prompt_tokens: [2, 7]
min_text_length: 201
max_new_tokens: 16
reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_label: POSITIVE
reward_clip: 1  # a positive review earns no more for further praise, which would only cost KL
rloo: true
batch_size: 8
num_generations: 8
beta: 0.065
learning_rate: 8.0e-4
lr_scheduler_type: linear
max_steps: 240
max_eval_rows: 300
