"""`improve`: rounds of recording, learning and measuring, and the residual method's stages."""
