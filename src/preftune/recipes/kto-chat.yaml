# preftune kto --config kto-chat --model MODEL --data DATA
# KTO with LoRA on any causal model. DATA has train and test splits with prompt, completion and label.
# If these are messages, a model without a chat template gets ChatML; for strings, add --chat_template chatml.
# Add --load_in_4bit for QLoRA, and --push_to_hub to upload.
dataset_train_split: train
dataset_test_split: test
use_peft: true
gradient_checkpointing: true
seed: 42
output_dir: runs/{model}-{data}-{time}
