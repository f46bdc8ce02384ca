# Three sources in three formats, split and packed for supervised fine-tuning.
stage: sft
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 256
sources:
  fibres: data/fibres.json # alpaca
  warp_sums: data/warp_sums.jsonl # OpenAI messages
  glossary: data/glossary.jsonl # sharegpt
split: { validation: 0.1 }
pack: { strategy: best_fit }
output: { path: out }
