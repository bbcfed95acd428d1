"""A user's own grounded captioner. It answers as GLaMM does: marked-up text and mask logits."""

import numpy as np
import torch


class RedBlocks(torch.nn.Module):
    def forward(self, image):
        red = (np.array(image) == (255, 0, 0)).all(-1)
        if not red.any():
            return {"caption": "Nothing is red.", "masks": []}
        logits = torch.tensor(red[None] - 0.5)
        return {"caption": "A <p>red block</p> [SEG] lies here.", "masks": logits}
