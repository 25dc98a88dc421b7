"""The train side: advantages, packing, the loss and the backends. Private."""
