# preftune kto --config kto-chat-small --data DATA
# KTO with LoRA on a small chat model, sized for two CPU cores. DATA has prompt, completion and label.
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
max_length: 192
batch_size: 8
max_eval_rows: 200
output_dir: runs/{model}-{data}-{time}
