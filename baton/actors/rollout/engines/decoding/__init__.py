"""The built-in engine's decoders, which compute the next logits of many samples."""
