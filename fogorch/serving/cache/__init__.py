"""The semantic cache: it answers a picture from what the model has said of pictures like it."""
