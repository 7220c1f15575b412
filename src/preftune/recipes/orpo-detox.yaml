# preftune orpo --config orpo-detox --model ADAPTER --data DATA
# Detoxification in nine languages. ADAPTER is a LoRA adapter for bigscience/mt0-xl, from supervised
# fine-tuning. DATA is a save_to_disk folder with train and test splits, in which detoxified_sentence
# is the model's own output. `preftune dpo` takes this recipe too.
dataset_train_split: train
dataset_test_split: test
columns:
  prompt: toxic_sentence
  chosen: neutral_sentence
  rejected: detoxified_sentence
prefix_column: lang
prefixes:
  en: "Detoxify: "
  es: "Desintoxicar: "
  de: "Entgiften: "
  ru: "Детоксифицируй: "
  uk: "Детоксифікуй: "
  ar: "إزالة السموم: "
  zh: "排毒："
  hi: "विषहरण: "
  am: "መርዝ መርዝ: "
max_prompt_length: 512
max_completion_length: 512
bf16: true
beta: 0.1
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 128
num_train_epochs: 3
batch_size: 4
predict_with_generate: true
eval_steps: 5000
save_steps: 5000
