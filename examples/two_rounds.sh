#!/usr/bin/env bash
# Two rounds of sampling, ranking and DPO. Each round samples from the last one's model, and has it as its reference.
#
#   examples/two_rounds.sh MODEL TRAIN_PROMPTS TEST_PROMPTS FOLDER --judge runs/judge --max_new_tokens 16
#
# What follows FOLDER goes to `pairs` and `compare`: the reward or judge, and how to write.
set -euo pipefail
start=$1 prompts=$2 unseen=$3 folder=$4
shift 4

model=$start
for round in 1 2; do
  run=$folder/round-$round
  preftune pairs --model "$model" --data "$prompts" --seed $round --output "$run/pairs.jsonl" "$@"
  preftune dpo --model "$model" --data "$run/pairs.jsonl" --output_dir "$run" \
    --learning_rate "${LEARNING_RATE:-5e-5}" --batch_size 16 --beta 0.2
  preftune compare --model "$run" --baseline "$start" --data "$unseen" --output "$run/comparison.json" "$@"
  model=$run
done
preftune report "$folder"/round-{1,2} --output "$folder/report.html"
