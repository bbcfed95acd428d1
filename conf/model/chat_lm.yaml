defaults:
  - causal_lm
  - _self_

name: HuggingFaceTB/SmolLM2-135M-Instruct # one with a chat template, on the Hub or in a folder
