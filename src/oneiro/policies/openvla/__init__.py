"""OpenVLA-OFT: two vision towers and a Llama that gives a chunk as tokens, in one pass."""
