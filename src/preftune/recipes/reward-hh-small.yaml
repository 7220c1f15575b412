# preftune reward --config reward-hh-small --data DATA
# A reward model for dialogue, with a head for each subset, sized for two CPU cores. DATA has whole
# transcripts as chosen and rejected, as Anthropic/hh-rlhf does, and a column subset.
model: HuggingFaceTB/SmolLM2-360M-Instruct
fit_head: only
num_hidden_layers: 16  # of 32
criterion_column: subset
chat_template: none
max_length: 256
max_prompt_length: 64
