"""The `Classifier`, and the networks that map normalised images to logits."""
