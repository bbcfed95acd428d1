"""`python -m muster.launch.probe` fails unless each GPU that it sees can compute."""

import torch

if __name__ == "__main__":
    for index in range(max(torch.cuda.device_count(), 1)):
        torch.ones(1 << 20, device=f"cuda:{index}").sum().item()
