_target_: muster.tasks.language_model.causal_lm
name: distilbert/distilgpt2 # a causal language model on the Hugging Face Hub, or a folder
lora: null # the arguments of peft's LoraConfig; see experiment/lora.yaml
dtype: float32 # bfloat16 halves the frozen weights under LoRA
bits: null # 4: bitsandbytes quantizes the frozen weights under LoRA (QLoRA)
