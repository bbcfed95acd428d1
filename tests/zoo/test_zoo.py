"""The cases of the zoo that differ most. `make zoo` runs them all."""

import pytest

from support import ROOT, Process

CASES = {
    "decoders": "causal:llama causal:gpt2 causal:mixtral causal:mamba masked:big_bird",
    "others": "seq2seq:t5 masked:mobilebert image:resnet image:swin audio:wav2vec2",
    "adapters": (
        "causal:llama:LoraConfig causal:llama:AdaLoraConfig causal:llama:PrefixTuningConfig "
        "causal:llama:IA3Config causal:llama:VBLoRAConfig"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_stock_models_equal_a_plain_loop_in_every_way(kind):
    process = Process(ROOT / "tests" / "zoo" / "compare.py", *CASES[kind].split(), cold=True)
    assert "5 of 5 cases hold" in process.ok(1200).stdout
