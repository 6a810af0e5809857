"""Sub-networks of pretrained backbones, which inherit the backbone's weights."""
