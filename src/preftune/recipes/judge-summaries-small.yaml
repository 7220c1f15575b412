# preftune judge --config judge-summaries-small --data DATA
# A judge of summaries, sized for two CPU cores. DATA has prompt, chosen and rejected,
# as CarperAI/openai_summarize_comparisons does.
model: google/flan-t5-small
max_length: 640
max_prompt_length: 64  # little more than the title, which makes an epoch several times cheaper
learning_rate: 3.0e-4
warmup_steps: 0.1
num_train_epochs: 3
batch_size: 16
max_eval_rows: 200
save_strategy: epoch
