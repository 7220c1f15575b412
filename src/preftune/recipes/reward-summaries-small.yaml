# preftune reward --config reward-summaries-small --data DATA
# A reward model for summaries that does not pay for length, sized for two CPU cores. DATA has prompt,
# chosen and rejected, as CarperAI/openai_summarize_comparisons does.
model: HuggingFaceTB/SmolLM2-135M-Instruct
fit_head: only
num_hidden_layers: 15  # of 30
length_control: true
max_length: 640
# ChatML without a system turn, which ends in the end token, where the head reads.
chat_template: "{% for m in messages %}{{ '' if loop.first else '\\n' }}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}{{ '\\n<|im_start|>assistant\\n' if add_generation_prompt }}"
