# preftune grpo --config grpo-arithmetic-small --data DATA
# Teaches SmolLM2 to add and subtract two-digit numbers, on two CPU cores.
# DATA has the columns prompt and answer, as examples/arithmetic.py writes them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
reward_function: numeric_match
max_new_tokens: 16
batch_size: 12
num_generations: 8
beta: 0
ref_model: none
learning_rate: 3.0e-4
lr_scheduler_type: linear
max_steps: 40
