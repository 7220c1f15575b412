# preftune grpo --config grpo-calculator-small --model MODEL --data DATA --tools TOOL
# Teaches a small model to answer sums with a calculator, on two CPU cores.
# MODEL has seen a few episodes in `preftune sft`. examples/arithmetic.py has those, DATA and the TOOL.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml
reward_function: numeric_match
max_new_tokens: 72
batch_size: 6
num_generations: 4
beta: 0
ref_model: none
learning_rate: 2.0e-4
lr_scheduler_type: linear
max_steps: 10
max_eval_rows: 48
