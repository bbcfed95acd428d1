# @package _global_
# Trains small adapters on a frozen language model: python train.py experiment=lora data.text=FILE
defaults:
  - override /task: language_model

model:
  lora:
    task_type: CAUSAL_LM
    r: 8
    lora_alpha: 16
    lora_dropout: 0.05
    target_modules: null # peft knows the attention layers of the usual models
    fan_in_fan_out: true # GPT-2 stores its weights transposed; false for most others

optim:
  lr: 1e-3
